"""Running contestants side by side: a process each, taking turns wave by wave."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import llama_cpp
import psutil
from rich.progress import track

from benchmarks.contestant import Contestant, Result
from benchmarks.report import notes
from benchmarks.script import Request, best_prefixes

_QUIET = 0.1  # seconds
_T = TypeVar("_T")


@dataclass
class Record:
    results: list[Result] = field(default_factory=list)  # of the waves that are timed
    decoded: int = 0
    peak_bytes: int = 0

    @property
    def seconds(self) -> list[float]:
        return [result.seconds for result in self.results]

    @property
    def first_tokens(self) -> list[float]:
        return [seconds for result in self.results for seconds in result.first_tokens]

    @property
    def tokens_a_second(self) -> float:
        tokens = sum(len(each) for result in self.results for each in result.arrivals)
        return tokens / sum(self.seconds)

    def against(self, other: Record) -> list[float]:
        """Ratios of pairs that ran moments apart, which cancels the machine's slow spells."""
        return [ours / theirs for ours, theirs in zip(self.seconds, other.seconds, strict=True)]


class _Replies:
    """What one contestant has sampled, to send back in place of the script's stand-ins."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, str], str] = {}  # by the question and the stand-in

    def note(self, wave: list[Request], texts: list[str]) -> None:
        for request, text in zip(wave, texts, strict=False):
            if request.is_sampled:
                self._texts[request.messages[-1]["content"], request.stand_in] = text

    def put_in(self, request: Request) -> Request:
        messages: list[Any] = request.messages[:1]
        for before, each in itertools.pairwise(request.messages):
            text = self._texts.get((before["content"], each["content"]), each["content"])
            messages.append(each | {"content": text})
        return replace(request, messages=messages)


def one_by_one(requests: Iterable[Request]) -> list[list[Request]]:
    return [[request] for request in requests]


def wait_for_quiet() -> None:
    """Let every contestant finish its lookahead and its writes.

    Two processes that decode at once spin on each other's cores, and stall for seconds.
    """

    def used() -> float:
        parent = psutil.Process()
        return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children()))

    before = -math.inf
    while (now := used()) - before > _QUIET / 4:
        before = now
        time.sleep(_QUIET)


def race(
    entrants: Mapping[str, Callable[[], Contestant]],
    waves: list[list[Request]],
    restarted: Iterable[str] = (),
) -> dict[str, Record]:
    """Those that are `restarted` get a new process for every wave."""
    records = {label: Record() for label in entrants}
    replies = {label: _Replies() for label in entrants}
    running: dict[str, Contestant] = {}
    sources = iter(best_prefixes([request for wave in waves for request in wave]))

    def stop(label: str) -> None:
        if label in running:
            records[label].peak_bytes = max(records[label].peak_bytes, running.pop(label).close())

    order, rng = list(entrants), random.Random(0)
    with contextlib.ExitStack() as stack:
        for label in order:
            stack.callback(stop, label)
        for wave in track(waves, "Requests", console=notes, transient=True, refresh_per_second=0.5):
            running |= {label: entrants[label]() for label in order if label not in running}
            source = max(next(sources)[1] for _ in wave)
            for label in order:
                result = running[label].serve(list(map(replies[label].put_in, wave)), source)
                replies[label].note(wave, result.texts)
                wait_for_quiet()
                records[label].decoded += result.decoded
                if wave[0].timed:
                    records[label].results.append(result)
                if label in restarted:
                    stop(label)
            rng.shuffle(order)  # nobody always follows one who leaves the machine busy
    return records


def apart(work: Callable[..., _T], *arguments: object) -> _T:
    """Do heavy work in another process, since a contestant's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


@functools.cache
def token_bytes(model: Path) -> int:
    return apart(_token_bytes, model)


def _token_bytes(model: Path) -> int:
    with contextlib.closing(llama_cpp.Llama(str(model), n_threads_batch=1, verbose=False)) as llm:
        llm.eval([0] * 100)
        return int(llama_cpp.llama_state_seq_get_size(llm.ctx, 0)) // 100
