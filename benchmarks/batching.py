"""What sharing decodes gains, and what it costs a caller who is alone."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import report
from benchmarks.contestant import OURS, STOCK, Result, Setup
from benchmarks.libraries import Apart, Library
from benchmarks.race import one_by_one, race
from benchmarks.script import Request, Script, least_decoded
from benchmarks.workloads import interleaved, no_reuse

_USERS = 8


class InTurn(Apart):
    """Sends a wave's requests one after the other, from one thread."""

    def serve(self, wave: list[Request], source: int) -> Result:
        results = [Apart.serve(self, [request], source) for request in wave]
        decoded, seconds = sum(r.decoded for r in results), sum(r.seconds for r in results)
        return Result(decoded, seconds, [result.arrivals[0] for result in results])


def _waves(requests: Iterator[Request], size: int) -> list[list[Request]]:
    return list(iter(lambda: list(itertools.islice(requests, size)), []))


def throughput(setup: Setup) -> Iterator[bool]:
    script, rows, targets = Script(setup.model), [], []
    cases = [(OURS, True, 200), (OURS, False, 200), (OURS, False, 0), (STOCK, False, 0)]
    for name, flash, opening in cases:
        own = replace(setup, flash=flash, slots=2)
        chats = interleaved(script, 0, opening, 6, _USERS, length=48)
        questions = (script.turn([], n, timed=n >= _USERS, length=48) for n in range(6 * _USERS))
        waves = _waves(chats if opening else questions, _USERS)
        at_once, in_turn = race(
            {"at once": partial(Apart, name, own), "in turn": partial(InTurn, name, own)}, waves
        ).values()
        tokens = round(median(len(request.prompt) for wave in waves[1:] for request in wave))
        speeds = (f"{record.tokens_a_second:.0f}" for record in (in_turn, at_once))
        rows.append([name, "on" if flash else "off", tokens, *speeds])
        if name == OURS:
            what = f"Speed at once, flash attention {rows[-1][1]}, {tokens} tokens"
            targets.append((what, in_turn.against(at_once), 1.4 if flash else 1.0))
    report.table(
        f"{_USERS} chats at once",
        ["", "Flash", "Prompt tokens", "In turn, tokens/s", "At once, tokens/s"],
        rows,
    )
    for what, ratios, least in targets:
        yield report.target(what, median(ratios), least, ratios, at_least=True)


def sizes(setup: Setup) -> None:
    """How the default of `parallel` was chosen."""
    waves = _waves(interleaved(Script(setup.model), 0, 10, 2, 31, length=32), 31)
    own = replace(setup, flash=True, slots=4)
    records = race(
        {
            str(size): partial(Apart, OURS, replace(own, cache={"parallel": size}))
            for size in (1, 4, 8, 16, 31)
        },
        waves,
    )
    gaps = {label: median(_gaps(r.results[-1].arrivals)) for label, r in records.items()}
    report.table(
        "The size of a batch",
        ["`parallel`", "Tokens/s", "Median gap in a stream, ms"],
        (
            [label, f"{r.tokens_a_second:.0f}", round(1000 * gaps[label])]
            for label, r in records.items()
        ),
    )


def lone_caller(setup: Setup) -> Iterator[bool]:
    waves = one_by_one(no_reuse(Script(setup.model), count=121, tokens=10))
    entrants = {
        STOCK: partial(Apart, STOCK, setup),
        "the main thread": partial(Apart, OURS, setup),
        "a worker thread": partial(Apart, OURS, replace(setup, from_worker=True)),
    }
    records = race(entrants, waves)
    stock = records.pop(STOCK)
    for label, record in records.items():
        ratios = record.against(stock)
        yield report.target(
            f"A lone caller on {label}, against stock", median(ratios), 1.02, ratios
        )


def burst(setup: Setup) -> Iterator[bool]:
    requests = list(interleaved(Script(setup.model), rules=1000, opening=20, turns=1, users=16))
    for flash in (True, False):
        library = Apart(OURS, replace(setup, flash=flash))
        decoded = library.serve(requests, -1).decoded
        library.close()
        what = f"Tokens decoded for a burst of 16, flash attention {'on' if flash else 'off'}"
        yield report.target(what, decoded / least_decoded(requests), 1.05)


def worst_gap(setup: Setup) -> None:
    script, rows = Script(setup.model), []
    short, long = script.turn([], "short", length=400), script.turn([], "long", 1960)
    for flash in (True, False):
        library = Library(OURS, replace(setup, flash=flash, n_ctx=4096))
        before, during, wait = _stream_beside(library, short, long)
        library.close()
        gaps = (median(_gaps([before])), median(_gaps([during])), max(_gaps([during])), wait)
        rows.append(["on" if flash else "off", *(round(1000 * seconds) for seconds in gaps)])
    report.table(
        f"A stream's gaps while a prompt of {len(long.prompt):,} tokens is read",
        ["Flash", "Before, ms", "Median, ms", "Worst, ms", "The prompt's first token, ms"],
        rows,
    )


def _stream_beside(
    library: Library, short: Request, long: Request
) -> tuple[list[float], list[float], float]:
    times: list[float] = []
    flowing = threading.Event()

    def newcomer() -> float:
        flowing.wait()
        return library.serve([long]).first_tokens[0]

    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(newcomer)
        for _ in library.llm.create_chat_completion(**short.arguments):
            times.append(time.perf_counter())
            if len(times) == 20:
                flowing.set()
            if wait.done():
                break
        return times[1:20], times[19:], wait.result()


def _gaps(streams: list[list[float]]) -> list[float]:
    return [later - earlier for times in streams for earlier, later in itertools.pairwise(times)]
