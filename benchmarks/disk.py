"""The disk tier: what a restart saves, what writing costs, and how the index grows."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import llamaprefix
from benchmarks import report
from benchmarks.contestants import DISK_CACHE, OURS, STOCK, Result
from benchmarks.race import race
from benchmarks.speed import paired_ratio, token_bytes
from benchmarks.workloads import QUESTION_TOKENS, Script, interleaved, least_decoded
from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.core.tokens import Tokens
from llamaprefix.store.addresses import Pages, scope_of
from llamaprefix.store.index import Row
from llamaprefix.testing import tiny_model

_RESTARTS, _BLOCKS_PER_CHAT, _TRIALS = 5, 8, 60


def after_a_restart(model: Path) -> Iterator[bool]:
    """Every turn of one chat is served by new processes."""
    script = Script(model)
    chat: list[Any] = []
    turns = [script.turn(chat, n, QUESTION_TOKENS if n else 1820) for n in range(_RESTARTS + 1)]
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        entrants: dict[str, tuple[str, dict[str, Any]]] = {
            "cold": (STOCK, {"n_ctx": 2304}),
            DISK_CACHE: (DISK_CACHE, {"n_ctx": 2304, "folder": theirs}),
            OURS: (OURS, {"n_ctx": 2304, "prefix_cache": {"directory": ours}}),
        }
        runs = [race(model, entrants, [turn]) for turn in turns][1:]
        sizes = {"cold": 0, DISK_CACHE: _size(theirs), OURS: _size(ours)}
    results = {label: [run[label][0] for run in runs] for label in entrants}
    report.table(
        "After a restart",
        ["", "First token, ms", "Request, ms", "Directory, MB"],
        ([label, *_times(each), sizes[label] // 10**6] for label, each in results.items()),
    )
    first = {label: median(r.first_token for r in each) for label, each in results.items()}
    yield report.target("First token, against cold", first[OURS] / first["cold"], 0.05)
    yield report.target(f"First token, against {DISK_CACHE}", first[OURS] / first[DISK_CACHE], 1)


def cost_of_writing(model: Path) -> Iterator[bool]:
    requests = list(interleaved(Script(model), rules=400, opening=200, turns=20))
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {"prefix_cache": {"directory": folder}}
        results = race(
            model, {"RAM only": (OURS, {}), "with a directory": (OURS, settings)}, requests
        )
        size = _size(folder)
    report.table(
        "The cost of writing",
        ["", "First token, ms", "Request, ms"],
        ([label, *_times(each)] for label, each in results.items()),
    )
    state = least_decoded(requests) * token_bytes(model)
    yield report.target("Request time", paired_ratio(*reversed(results.values())), 1.03)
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


def _times(results: list[Result]) -> list[str]:
    firsts, wholes = [r.first_token for r in results], [r.seconds for r in results]
    return [report.milliseconds(firsts), report.milliseconds(wholes)]


def _size(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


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
    disk = backend.guard.executor.disk if backend else None
    assert disk is not None
    with disk._directory.writing() as index:
        for seed in range(blocks // _BLOCKS_PER_CHAT):
            pages, parent = Pages(scope_of(disk._model, ""), _chat(seed)), 0
            for start in range(0, len(pages.tokens), BLOCK_TOKENS):
                end = start + BLOCK_TOKENS
                row = Row(0, parent, pages.page(end), pages.path(end), start, end, 0, 0, seed)
                parent = index.insert(row, disk._model, pages.scope)


def _open_and_look_up(folder: str, tokens: Tokens) -> tuple[float, float]:
    started = time.perf_counter()
    llm = _open(folder)
    opened = time.perf_counter()
    found = llm.prefix_cache.lookup(tokens).disk_tokens
    done = time.perf_counter()
    llm.close()
    assert found == len(tokens) - 1
    return opened - started, done - opened
