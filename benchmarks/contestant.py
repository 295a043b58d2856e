"""What every contestant is given, and what it gives back."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmarks.script import Request

STOCK, RAM_CACHE, DISK_CACHE = "stock", "LlamaRAMCache", "LlamaDiskCache"
LLAMA_SERVER, EXAMPLE_SERVER = "llama-server", "examples/server"
SLOT_FILES = "llama-server, slot saved by hand"
SLOTS_IN_TURN = "llama-server, slots in turn"
NGRAMS = "llama-server, n-gram drafts"
FLOOR, OURS, OUR_SERVER = "floor", "llamaprefix", "llamaprefix serve"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The same for every contestant in a race. A peer turns it into its own best settings."""

    model: Path
    n_ctx: int = 2048
    threads: int = os.cpu_count() or 1
    gpu_layers: int = -1
    flash: bool = False
    keys: str = "f16"  # their type
    budget: int = 2 * 1024**3  # bytes of saved state, beyond one context
    slots: int = 1  # contexts that a server may spend the budget on instead
    is_tight: bool = False  # our server must keep to the budget too, instead of choosing its pool
    shift: bool = False
    folder: Path | None = None  # for state that outlives the process
    cache: dict[str, Any] = field(default_factory=dict)  # more of our own settings
    options: tuple[str, ...] = ()  # more of a server's
    from_worker: bool = False  # a lone request is not sent from the main thread


@dataclass(frozen=True)
class Result:
    """Of one wave: the requests that were sent at the same moment."""

    decoded: int
    seconds: float
    arrivals: list[list[float]]  # for each request, the seconds to each token
    texts: list[str] = field(default_factory=list)

    @property
    def first_tokens(self) -> list[float]:
        return [each[0] for each in self.arrivals]


class Contestant(Protocol):
    def serve(self, wave: list[Request], source: int) -> Result:
        """`source` is the number of the earlier request that shares the most with this one."""

    def close(self) -> int:
        """Returns the process's peak memory in bytes."""


def time_wave(
    wave: list[Request], send: Callable[[Request], Iterable[Any]], *, from_worker: bool = False
) -> Result:
    """Its `decoded` is left to the caller."""

    def read(request: Request) -> tuple[list[float], str]:
        texts, arrivals = [], []
        for chunk in send(request):
            if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                arrivals.append(time.perf_counter() - started)
                texts.append(text)
        assert len(texts) == len(request.reply), texts
        assert request.is_sampled or len(set(map(str.strip, texts))) == 1, texts
        return arrivals, "".join(texts)

    with ThreadPoolExecutor(len(wave)) as pool:
        started = time.perf_counter()
        replies = list((pool.map if from_worker or len(wave) > 1 else map)(read, wave))
        seconds = time.perf_counter() - started
    return Result(0, seconds, [times for times, _ in replies], [text for _, text in replies])


def peak_bytes(maxrss: int) -> int:
    return maxrss * (1 if sys.platform == "darwin" else 1024)
