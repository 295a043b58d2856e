"""The contestants that run in process: stock `Llama`, its caches, the floor and ours."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as api
from llama_cpp.llama_cache import LlamaDiskCache, LlamaRAMCache

import llamaprefix
from benchmarks.contestant import (
    DISK_CACHE,
    FLOOR,
    OURS,
    RAM_CACHE,
    Result,
    Setup,
    peak_bytes,
    time_wave,
)
from benchmarks.script import Request


class Library:
    def __init__(self, name: str, setup: Setup) -> None:
        settings: dict[str, Any] = {
            "n_ctx": setup.n_ctx,
            "n_threads": setup.threads,
            "n_threads_batch": setup.threads,
            "n_gpu_layers": 0 if setup.cache.get("deterministic") else setup.gpu_layers,
            "flash_attn": setup.flash,
            "type_k": getattr(llama_cpp, f"GGML_TYPE_{setup.keys.upper()}"),
            "verbose": False,
        }
        self._setup, self._stack = setup, contextlib.ExitStack()
        self._states: list[llama_cpp.LlamaState] | None = [] if name == FLOOR else None
        self._lock = contextlib.nullcontext() if name == OURS else threading.Lock()
        self.llm: llama_cpp.Llama
        if name == OURS:
            cache = {"ram": setup.budget, "shift": setup.shift, "directory": setup.folder}
            cache["pool_tokens"] = setup.n_ctx * (setup.slots if setup.flash else 1)
            self.llm = llamaprefix.Llama(setup.model, prefix_cache=cache | setup.cache, **settings)
        else:
            self.llm = llama_cpp.Llama(str(setup.model), **settings)
        if name == DISK_CACHE:
            folder = setup.folder or self._stack.enter_context(tempfile.TemporaryDirectory())
            self.llm.set_cache(LlamaDiskCache(str(folder), 20 * 1024**3))
        if name == RAM_CACHE:
            self.llm.set_cache(LlamaRAMCache(setup.budget))

    def serve(self, wave: list[Request], source: int = -1) -> Result:
        """The floor is first given, for free, the state that request number `source` left."""
        if self._states is not None and source >= 0:
            self.llm.load_state(self._states[source])
        with counting() as decoded:
            result = time_wave(wave, self._send, from_worker=self._setup.from_worker)
        if self._states is not None:
            state = self.llm.save_state()
            state.scores = np.zeros((1, 1), np.float32)  # 100 MB that nothing reads
            self._states.append(state)
        return replace(result, decoded=sum(decoded))

    def close(self) -> int:
        self.llm.close()
        self._stack.close()
        return peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    def _send(self, request: Request) -> Iterator[Any]:
        with self._lock:
            yield from self.llm.create_chat_completion(**request.arguments)


@contextlib.contextmanager
def counting() -> Iterator[list[int]]:
    """Yields the size of each batch that reaches `llama_decode`."""
    decoded: list[int] = []
    decode = api.llama_decode

    def count(ctx: Any, batch: Any) -> Any:
        decoded.append(batch.n_tokens)
        return decode(ctx, batch)

    api.llama_decode = count
    try:
        yield decoded
    finally:
        api.llama_decode = decode


class Apart:
    """A `Library` in a process of its own."""

    def __init__(self, name: str, setup: Setup) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_load, name, setup).result()

    def serve(self, wave: list[Request], source: int) -> Result:
        return self._process.submit(_serve, wave, source).result()

    def close(self) -> int:
        with self._process:
            return self._process.submit(_close).result()


_library: Library


def _load(name: str, setup: Setup) -> None:
    global _library
    _library = Library(name, setup)


def _serve(wave: list[Request], source: int) -> Result:
    return _library.serve(wave, source)


def _close() -> int:
    return _library.close()
