"""Stock `Llama`, its RAM cache, the floor and ours, behind one way of sending a request."""

from __future__ import annotations

import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as api
from llama_cpp.llama_cache import LlamaDiskCache, LlamaRAMCache
from numpy.typing import NDArray

import llamaprefix
from benchmarks.workloads import Request

STOCK, RAM_CACHE, FLOOR, OURS = "stock", "LlamaRAMCache", "floor", "llamaprefix"
DISK_CACHE = "LlamaDiskCache"
_BUDGET = 2 * 1024**3


@dataclass(frozen=True)
class Result:
    decoded: int  # counted at llama_decode
    first_token: float
    seconds: float
    peak_bytes: int


class Contestant:
    def __init__(self, name: str, model: Path, settings: dict[str, Any]) -> None:
        threads = os.cpu_count()
        settings = {"n_ctx": 2048, "n_threads": threads, "verbose": False} | settings
        self.llm = (llamaprefix.Llama if name == OURS else llama_cpp.Llama)(str(model), **settings)
        if name == DISK_CACHE:
            self.llm.set_cache(LlamaDiskCache(settings["folder"], 10 * _BUDGET))
        if name == RAM_CACHE:
            self.llm.set_cache(LlamaRAMCache(_BUDGET))
        self._states: list[llama_cpp.LlamaState] | None = [] if name == FLOOR else None

    def serve(self, request: Request, source: int = -1) -> Result:
        """The floor is first given, for free, the state that request number `source` left."""
        if self._states is not None and source >= 0:
            self.llm.load_state(self._states[source])
        result = self._time(request)
        if self._states is not None:
            state = self.llm.save_state()
            state.scores = np.zeros((1, 1), np.float32)  # 100 MB that nothing reads
            self._states.append(state)
        return result

    def _time(self, request: Request) -> Result:
        decoded: list[int] = []
        sampled: list[float] = []
        decode = api.llama_decode

        def count(ctx: Any, batch: Any) -> Any:
            decoded.append(batch.n_tokens)
            return decode(ctx, batch)

        def follow_script(_: object, logits: NDArray[np.float32]) -> NDArray[np.float32]:
            logits[request.reply[len(sampled)]] = 1e4
            sampled.append(time.perf_counter())
            return logits

        api.llama_decode = count
        try:
            started = time.perf_counter()
            reply: Any = self.llm.create_chat_completion(
                request.messages,
                max_tokens=len(request.reply),
                temperature=0,
                logits_processor=llama_cpp.LogitsProcessorList([follow_script]),
            )
            seconds = time.perf_counter() - started
        finally:
            api.llama_decode = decode
        assert reply["usage"]["completion_tokens"] == len(request.reply)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        return Result(sum(decoded), sampled[0] - started, seconds, peak)


def count_decoded(name: str, model: Path, requests: list[Request], **settings: Any) -> list[int]:
    contestant = Contestant(name, model, settings)
    return [contestant.serve(request).decoded for request in requests]
