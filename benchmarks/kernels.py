"""llama.cpp's attention on its own: why the server has a mirror, and defragments its pool."""

from __future__ import annotations

import contextlib
import itertools
import time
from statistics import median
from typing import Any

import numpy as np
from llama_cpp import Llama
from llama_cpp import llama_cpp as api

from benchmarks import report
from benchmarks.contestant import Setup
from llamaprefix.engine.batch import BatchBuffer
from llamaprefix.engine.upstream import LlamaContext

_CELLS, _BATCHES, _TRIALS = (200, 1400), (1, 30, 63, 64), 7
_SEQUENCES, _LENGTH, _STRETCHES, _STEPS = 8, 768, (1, 16, 64), 31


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


def order_of_cells(setup: Setup) -> None:
    """One pool with flash attention, in which the sequences take turns to get so many cells."""
    llm, batch = (
        Llama(str(setup.model), n_gpu_layers=setup.gpu_layers, verbose=False),
        BatchBuffer(512),
    )
    params = api.llama_context_default_params()
    params.n_threads = params.n_threads_batch = setup.threads
    params.n_ctx, params.n_seq_max, params.kv_unified = 8192, _SEQUENCES, True
    params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED

    def decode(context: LlamaContext, positions: range, rows: int) -> float:
        stretch = np.ones(positions.step, np.int32)
        for n, (position, seq) in enumerate(itertools.product(positions, range(_SEQUENCES))):
            filled = batch.put(n * len(stretch), seq, position, stretch, rows)
        started = time.perf_counter()
        assert api.llama_decode(context.ctx, filled) == 0
        api.llama_synchronize(context.ctx)
        return time.perf_counter() - started

    with contextlib.ExitStack() as stack:
        pools = [LlamaContext(model=llm._model, params=params, verbose=False) for _ in _STRETCHES]
        for pool, stretch in zip(pools, _STRETCHES, strict=True):
            stack.callback(pool.close)
            for start in range(0, _LENGTH, 64):
                decode(pool, range(start, start + 64, stretch), rows=0)
        steps = range(_LENGTH, _LENGTH + _STEPS)
        trials = [[decode(pool, range(at, at + 1), rows=1) for pool in pools] for at in steps]
    times = (f"{1000 * median(each):.1f}" for each in zip(*trials, strict=True))
    title = f"A step for {_SEQUENCES} sequences of {_LENGTH} cells"
    report.table(title, ["Cells in a stretch", "ms"], zip(_STRETCHES, times, strict=True))
