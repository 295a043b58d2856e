"""`llamaprefix simulate`: the hit rate that a trace would get, and how it grows with RAM."""

from __future__ import annotations

import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track
from rich.progress_bar import ProgressBar
from rich.table import Table

from llamaprefix.cli.output import failing_as, notes, out
from llamaprefix.replay import policies
from llamaprefix.replay.fleet import replay_on
from llamaprefix.replay.trace import Trace, read_trace

_POLICIES = {
    "hit_rate": policies.ours,
    "lru_hit_rate": policies.least_recently_used,
    "best_hit_rate": policies.best_possible,
}
_COLUMNS = {
    "capacity_tokens": ("Capacity, tokens", "{:,}"),
    "lru_hit_rate": ("LRU", "{:.1%}"),
    "best_hit_rate": ("Best possible", "{:.1%}"),
    "one_cache_hit_rate": ("One cache", "{:.1%}"),
    "default_router_hit_rate": ("Ray's router", "{:.1%}"),
    "busiest": ("Busiest replica", "{:.2f}x"),
    "hit_rate": ("Hit rate", "{:.1%}"),
}


def simulate(
    trace: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="JSONL in Mooncake's format.")
    ],
    capacity_tokens: Annotated[
        list[int], typer.Option(min=0, max=2**40, help="Repeat it to draw a curve.")
    ],
    block_tokens: Annotated[int, typer.Option(min=1, help="The tokens for each hash id.")] = 512,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=256, help="Route to so many, which share the capacity.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line for each capacity.")] = False,
) -> None:
    """Replay a trace through the cache with no model, beside LRU and the best possible."""
    with failing_as("can't simulate"):
        prompts = read_trace(trace, block_tokens)
    results = _replay(prompts, sorted(set(capacity_tokens)), replicas)
    if as_json:
        print(*map(json.dumps, results), sep="\n")
    else:
        _draw(results)


def _replay(trace: Trace, capacities: list[int], replicas: int | None) -> list[dict[str, Any]]:
    totals = {"requests": len(trace.prompts), "prompt_tokens": sum(p.length for p in trace.prompts)}
    totals |= {"replicas": replicas} if replicas else {}
    results: dict[int, dict[str, Any]] = {c: {"capacity_tokens": c, **totals} for c in capacities}
    runs = [partial(_of_policy, name, policy) for name, policy in _POLICIES.items()]
    if replicas:
        runs = [
            partial(_of_fleet, replicas, "", by_prefix=True),
            partial(_of_fleet, replicas, "default_router_", by_prefix=False),
            partial(_of_policy, "one_cache_hit_rate", policies.ours),
        ]
    workers = min(os.cpu_count() or 1, len(capacities) * len(runs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [(each, pool.submit(run, trace, each)) for run in runs for each in capacities]
        for capacity, future in track(futures, "Replaying", console=notes, transient=True):
            results[capacity] |= future.result()
    return list(results.values())


def _of_policy(
    name: str, policy: Callable[[Trace, int], list[int]], trace: Trace, capacity: int
) -> dict[str, float]:
    return {name: trace.hit_rate(policy(trace, capacity))}


def _of_fleet(
    replicas: int, prefix: str, trace: Trace, capacity: int, *, by_prefix: bool
) -> dict[str, float]:
    outcome = replay_on(trace, capacity, replicas, by_prefix=by_prefix)
    return {prefix + name: value for name, value in vars(outcome).items()}


def _draw(results: list[dict[str, Any]]) -> None:
    first = results[0]
    out.print(f"{first['requests']:,} requests with {first['prompt_tokens']:,} prompt tokens")
    names = [name for name in _COLUMNS if name in first]
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(_COLUMNS[name][0], justify="right")
    most = max(result["hit_rate"] for result in results) or 1
    for result in results:
        curve = [ProgressBar(most, result["hit_rate"], 30)] if len(results) > 1 else []
        table.add_row(*(_COLUMNS[name][1].format(result[name]) for name in names), *curve)
    out.print(table)
    out.print("`llamaprefix inspect MODEL --ram SIZE` says how many tokens a budget holds.")
