"""`llamaprefix simulate`: the hit rate that a trace would get, and how it grows with RAM."""

from __future__ import annotations

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track
from rich.progress_bar import ProgressBar
from rich.table import Table

from llamaprefix.cli.output import failing_as, notes, out
from llamaprefix.replay import policies
from llamaprefix.replay.trace import Trace, read_trace

_POLICIES = {
    "hit_rate": policies.ours,
    "lru_hit_rate": policies.least_recently_used,
    "best_hit_rate": policies.best_possible,
}


def simulate(
    trace: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="JSONL in Mooncake's format.")
    ],
    capacity_tokens: Annotated[
        list[int], typer.Option(min=0, max=2**40, help="Repeat it to draw a curve.")
    ],
    block_tokens: Annotated[int, typer.Option(min=1, help="The tokens for each hash id.")] = 512,
    as_json: Annotated[bool, typer.Option("--json", help="One line for each capacity.")] = False,
) -> None:
    """Replay a trace through the cache with no model, beside LRU and the best possible."""
    with failing_as("can't simulate"):
        prompts = read_trace(trace, block_tokens)
    results = _replay(prompts, sorted(set(capacity_tokens)))
    if as_json:
        print(*map(json.dumps, results), sep="\n")
    else:
        _draw(results)


def _replay(trace: Trace, capacities: list[int]) -> list[dict[str, Any]]:
    totals = {"requests": len(trace.prompts), "prompt_tokens": sum(p.length for p in trace.prompts)}
    results: dict[int, dict[str, Any]] = {c: {"capacity_tokens": c, **totals} for c in capacities}
    workers = min(os.cpu_count() or 1, len(capacities) + 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        runs = [
            (capacity, name, pool.submit(policy, trace, capacity))
            for name, policy in _POLICIES.items()
            for capacity in capacities
        ]
        for capacity, name, run in track(runs, "Replaying", console=notes, transient=True):
            results[capacity][name] = trace.hit_rate(run.result())
    return list(results.values())


def _draw(results: list[dict[str, Any]]) -> None:
    first = results[0]
    out.print(f"{first['requests']:,} requests with {first['prompt_tokens']:,} prompt tokens")
    table = Table(box=None, pad_edge=False)
    for heading in ("Capacity, tokens", "LRU", "Best possible", "Hit rate"):
        table.add_column(heading, justify="right")
    most = max(result["best_hit_rate"] for result in results) or 1
    for result in results:
        rates = (result[name] for name in ("lru_hit_rate", "best_hit_rate", "hit_rate"))
        table.add_row(
            f"{result['capacity_tokens']:,}",
            *(f"{rate:.1%}" for rate in rates),
            ProgressBar(most, result["hit_rate"], 30) if len(results) > 1 else "",
        )
    out.print(table)
    out.print("`llamaprefix inspect MODEL --ram SIZE` says how many tokens a budget holds.")
