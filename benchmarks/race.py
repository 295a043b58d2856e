"""Running contestants side by side: a process each, taking turns request by request."""

from __future__ import annotations

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from rich.progress import track

from benchmarks.contestants import Contestant, Result
from benchmarks.report import notes
from benchmarks.workloads import Request, best_prefixes

_contestant: Contestant


def _load(name: str, model: Path, settings: dict[str, Any]) -> None:
    global _contestant
    _contestant = Contestant(name, model, settings)


def _close() -> None:
    _contestant.llm.close()


def _serve(request: Request, source: int) -> Result:
    return _contestant.serve(request, source)


def race(
    model: Path, entrants: dict[str, tuple[str, dict[str, Any]]], requests: list[Request]
) -> dict[str, list[Result]]:
    """`entrants` gives the contestant and the settings for each label."""
    results: dict[str, list[Result]] = {label: [] for label in entrants}
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        order = [
            (
                label,
                stack.enter_context(ProcessPoolExecutor(1, spawn, _load, (name, model, settings))),
            )
            for label, (name, settings) in entrants.items()
        ]
        work = list(zip(requests, best_prefixes(requests), strict=True))
        for request, (_, source) in track(
            work, "Requests", console=notes, transient=True, refresh_per_second=0.5
        ):
            for label, process in order:
                results[label].append(process.submit(_serve, request, source).result())
            order.append(order.pop(0))  # nobody always goes first
        for _, process in order:
            process.submit(_close).result()
    return results
