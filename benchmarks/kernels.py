"""llama.cpp's two attention kernels, on stock `Llama`: the reason for the server's mirror."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

from llama_cpp import Llama
from llama_cpp import llama_cpp as api

from benchmarks import report
from benchmarks.contestant import Setup

_CELLS, _BATCHES, _TRIALS = (200, 1400), (1, 30, 63, 64), 7


def _seconds(llm: Llama, cells: int, batch: int) -> float:
    llm.eval([1] * max(0, cells - llm.n_tokens))
    llm.n_tokens = cells  # `eval` removes the cells after these
    started = time.perf_counter()
    llm.eval([1] * batch)
    api.llama_synchronize(llm.ctx)
    return time.perf_counter() - started


def flash_against_plain(setup: Setup) -> None:
    settings: Any = {"n_threads": setup.threads, "n_threads_batch": setup.threads, "verbose": False}
    settings |= {"n_ctx": 2048, "n_gpu_layers": setup.gpu_layers}
    pair = [Llama(str(setup.model), flash_attn=flash, **settings) for flash in (True, False)]
    rows = []
    for cells in _CELLS:
        for batch in _BATCHES:
            trials = [[_seconds(llm, cells, batch) for llm in pair] for _ in range(_TRIALS)]
            times = (f"{1000 * median(each):.1f}" for each in zip(*trials, strict=True))
            rows.append([cells, batch, *times])
    report.table("One decode", ["Cells in use", "Tokens", "Flash, ms", "Plain, ms"], rows)
