"""The disk tier: what writing costs, and how the index grows."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import llamaprefix
from benchmarks import report
from benchmarks.contestant import OURS, Setup
from benchmarks.libraries import Apart
from benchmarks.race import one_by_one, race, token_bytes
from benchmarks.script import Script, least_decoded
from benchmarks.workloads import interleaved
from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.core.tokens import Tokens
from llamaprefix.store.addresses import Pages, scope_of
from llamaprefix.store.index import Row
from llamaprefix.testing import tiny_model

_BLOCKS_PER_CHAT, _TRIALS = 8, 60


def cost_of_writing(setup: Setup) -> Iterator[bool]:
    requests = list(interleaved(Script(setup.model), rules=400, opening=200, turns=20))
    with tempfile.TemporaryDirectory() as folder:
        setups = {"RAM only": setup, "with a directory": replace(setup, folder=Path(folder))}
        entrants = {label: partial(Apart, OURS, each) for label, each in setups.items()}
        records = race(entrants, one_by_one(requests))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    report.table(
        "The cost of writing",
        ["", "First token, ms", "Request, ms"],
        (
            [label, report.milliseconds(record.first_tokens), report.milliseconds(record.seconds)]
            for label, record in records.items()
        ),
    )
    state = least_decoded(requests) * token_bytes(setup.model)
    ratios = records["with a directory"].against(records["RAM only"])
    yield report.target("Request time", median(ratios), 1.03, ratios)
    yield report.target(
        f"The directory, against {state // 10**6} MB of distinct state", size / state, 1.1
    )


def growth_of_the_index() -> Iterator[bool]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        stores = {10_000: small, 100_000: large}
        for blocks, folder in stores.items():
            _fill_index(folder, blocks)
        seconds: dict[int, list[tuple[float, float]]] = {blocks: [] for blocks in stores}
        for trial in range(_TRIALS):
            for blocks, folder in stores.items():
                seconds[blocks].append(_open_and_look_up(folder, _chat(trial * 17)))
    medians = {blocks: np.median(each, axis=0) for blocks, each in seconds.items()}
    report.table(
        "The size of the index",
        ["Blocks", "Loading a tiny model on the store, ms", "Looking up 2,048 tokens, ms"],
        ([blocks, *(f"{1000 * value:.2f}" for value in pair)] for blocks, pair in medians.items()),
    )
    for what, ratio in zip(
        ("Opening", "Looking up"), medians[100_000] / medians[10_000], strict=True
    ):
        yield report.target(f"{what}, with ten times the blocks", ratio, 1.25)


def _chat(seed: int) -> Tokens:
    return np.random.default_rng(seed).integers(
        256, size=_BLOCKS_PER_CHAT * BLOCK_TOKENS, dtype=np.int32
    )


def _open(folder: str) -> llamaprefix.Llama:
    return llamaprefix.Llama(
        tiny_model(), n_ctx=2304, verbose=False, prefix_cache={"directory": folder}
    )


def _fill_index(folder: str, blocks: int) -> None:
    """Rows without files: opening and looking up read none."""
    backend = _open(folder)._prefix_loaded.backend
    disk = backend.manager.writer.disk if backend and backend.manager.writer else None
    assert disk is not None
    with disk.directory.writing() as index:
        for seed in range(blocks // _BLOCKS_PER_CHAT):
            pages, parent = Pages(scope_of(disk.model.key, ""), _chat(seed)), 0
            for start in range(0, len(pages.tokens), BLOCK_TOKENS):
                end = start + BLOCK_TOKENS
                row = Row(0, parent, pages.page(end), pages.path(end), start, end, 0, 0, seed)
                parent = index.insert(row, disk.model.key, pages.scope)


def _open_and_look_up(folder: str, tokens: Tokens) -> tuple[float, float]:
    started = time.perf_counter()
    llm = _open(folder)
    opened = time.perf_counter()
    found = llm.prefix_cache.lookup(tokens).disk_tokens
    done = time.perf_counter()
    llm.close()
    assert found == len(tokens) - 1
    return opened - started, done - opened
