"""A trace at several capacities, each beside what it should be compared with."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from llamaprefix.replay import policies
from llamaprefix.replay.fleet import replay_on
from llamaprefix.replay.trace import Trace

Figures = dict[str, float]
Run = Callable[[Trace, int], Figures]


def simulate_all(
    trace: Trace,
    capacities: list[int],
    replicas: int | None,
    track: Callable[[Sequence[Any]], Iterable[Any]],
) -> list[Figures]:
    """The figures for each capacity. `track` wraps the list of runs as they are waited for."""
    totals = {"requests": len(trace.prompts), "prompt_tokens": sum(p.length for p in trace.prompts)}
    totals |= {"replicas": replicas} if replicas else {}
    results: dict[int, Figures] = {each: {"capacity_tokens": each, **totals} for each in capacities}
    runs = _runs(replicas)
    workers = min(os.cpu_count() or 1, len(capacities) * len(runs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [(each, pool.submit(run, trace, each)) for run in runs for each in capacities]
        for capacity, future in track(futures):
            results[capacity] |= future.result()
    return list(results.values())


def _runs(replicas: int | None) -> list[Run]:
    if replicas:
        return [
            partial(_of_fleet, replicas, "", by_prefix=True),
            partial(_of_fleet, replicas, "default_router_", by_prefix=False),
            partial(_of_policy, "one_cache_hit_rate", policies.ours),
        ]
    return [
        partial(_of_policy, "hit_rate", policies.ours),
        partial(_of_policy, "lru_hit_rate", policies.least_recently_used),
        partial(_of_policy, "best_hit_rate", policies.best_possible),
    ]


def _of_policy(
    name: str, policy: Callable[[Trace, int], list[int]], trace: Trace, capacity: int
) -> Figures:
    return {name: trace.hit_rate(policy(trace, capacity))}


def _of_fleet(
    replicas: int, prefix: str, trace: Trace, capacity: int, *, by_prefix: bool
) -> Figures:
    outcome = replay_on(trace, capacity, replicas, by_prefix=by_prefix)
    return {prefix + name: value for name, value in vars(outcome).items()}
