"""The policy against LRU: on a recorded trace, and on made-up traffic that it was not tuned on."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import report
from llamaprefix.replay import policies
from llamaprefix.replay.trace import Prompt, Trace, read_trace

_BLOCK = 512
_WANTED = {2_000: 11.0, 6_000: 18.5, 20_000: 30.5}
_REQUESTS = 4_000
Paths = Iterator[list[object]]


def on_a_trace(path: Path) -> Iterator[bool]:
    trace, rows, rates = read_trace(path), [], {}
    half = len(trace.prompts) // 2
    for blocks in _WANTED:
        started = time.perf_counter()
        ours = policies.ours(trace, blocks * _BLOCK)
        seconds = time.perf_counter() - started
        lru, best = (
            policy(trace, blocks * _BLOCK)
            for policy in (policies.least_recently_used, policies.best_possible)
        )
        halves = (
            f"{trace.hit_rate(ours, *part):.1%} ({trace.hit_rate(lru, *part):.1%})"
            for part in ((0, half), (half, None))
        )
        whole = (f"{trace.hit_rate(each):.1%}" for each in (lru, ours, best))
        rows.append([blocks, *whole, *halves, round(seconds)])
        rates[blocks] = 100 * trace.hit_rate(ours)
    halves_header = ["First half (LRU)", "Second half (LRU)"]
    report.table(
        "The hit rate on a trace",
        ["Blocks", "LRU", "llamaprefix", "Best possible", *halves_header, "Replay, s"],
        rows,
    )
    for blocks, least in _WANTED.items():
        yield report.target(f"At {blocks:,} blocks", rates[blocks], least, at_least=True, unit="%")


def on_other_traffic() -> Iterator[bool]:
    rows, worst = [], 1.0
    for name, traffic in _TRAFFIC.items():
        trace, row = _as_trace(traffic(random.Random(0))), [name]
        for blocks in (200, 600, 2_000):
            ours, lru = (
                trace.hit_rate(policy(trace, blocks * _BLOCK))
                for policy in (policies.ours, policies.least_recently_used)
            )
            row.append(f"{ours:.1%} ({lru:.1%})")
            worst = min(worst, ours - lru)
        rows.append(row)
    report.table(
        "The hit rate on other traffic, with LRU's in brackets",
        ["", "200 blocks", "600 blocks", "2,000 blocks"],
        rows,
    )
    yield report.target(
        "The worst less LRU's, to a tenth",
        round(100 * worst, 1) + 0.0,
        0,
        at_least=True,
        unit=" points",
    )


def _as_trace(paths: Paths) -> Trace:
    """Every prompt ends in half a block of its own, as in Mooncake's traces."""
    numbers: dict[object, int] = {}
    prompts = []
    for index, path in enumerate(itertools.islice(paths, _REQUESTS)):
        blocks = tuple(numbers.setdefault(block, len(numbers)) for block in (*path, index))
        prompts.append(Prompt(blocks, len(blocks) * _BLOCK - _BLOCK // 2))
    return Trace(prompts)


def _chats(rng: random.Random, turns: Callable[[], int], users: int = 100) -> Paths:
    def fresh() -> tuple[list[object], int]:
        return ["rules", *(object() for _ in range(rng.randint(1, 8)))], turns()

    chats = [fresh() for _ in range(users)]
    while True:
        path, left = chats[user := rng.randrange(users)]
        yield path
        longer = [*path, *(object() for _ in range(rng.randint(1, 2)))]
        chats[user] = (longer, left - 1) if left > 1 else fresh()


def _documents(rng: random.Random, drift: float = 0) -> Paths:
    weights = [1 / rank for rank in range(1, 501)]
    for number in itertools.count():
        document = rng.choices(range(500), weights)[0] + int(number * drift)
        yield [(document, page) for page in range(2 + document * 7 % 13)]


def _mixed(rng: random.Random) -> Paths:
    one_offs = ([object() for _ in range(rng.randint(1, 12))] for _ in itertools.count())
    sources = [_chats(rng, lambda: rng.randint(1, 10), 40), _documents(rng), one_offs]
    while True:
        yield next(rng.choice(sources))


_TRAFFIC: dict[str, Callable[[random.Random], Paths]] = {
    "Chats of any length": lambda rng: _chats(rng, lambda: 1 + int(rng.expovariate(0.25))),
    "Chats of two turns": lambda rng: _chats(rng, lambda: 2),
    "A few long agent runs": lambda rng: _chats(rng, lambda: rng.randint(10, 30), 12),
    "Popular documents": _documents,
    "Documents whose fashion changes": lambda rng: _documents(rng, 0.05),
    "Documents in a loop": lambda rng: (
        [(number % 100, page) for page in range(8)] for number in itertools.count()
    ),
    "Chats, documents and one-offs": _mixed,
    "Long chats, then chats of two turns": lambda rng: itertools.chain(
        itertools.islice(_chats(rng, lambda: rng.choice([1, 1, 15])), _REQUESTS // 2),
        _chats(rng, lambda: 2),
    ),
}
