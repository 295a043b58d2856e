"""`llamaprefix simulate`: the hit rate that a trace would get, and how it grows with RAM."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track
from rich.progress_bar import ProgressBar
from rich.table import Table

from llamaprefix.cli.output import failing_as, notes, out
from llamaprefix.replay.simulation import Figures, simulate_all
from llamaprefix.replay.trace import read_trace

_COLUMNS = {
    "capacity_tokens": ("Capacity, tokens", "{:,}"),
    "lru_hit_rate": ("LRU", "{:.1%}"),
    "best_hit_rate": ("Best possible", "{:.1%}"),
    "one_cache_hit_rate": ("One cache", "{:.1%}"),
    "default_router_hit_rate": ("Ray's router", "{:.1%}"),
    "hit_rate": ("llamaprefix", "{:.1%}"),
    "busiest": ("Its busiest replica", "{:.2f}x"),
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
    progress = partial(track, description="Replaying", console=notes, transient=True)
    results = simulate_all(prompts, sorted(set(capacity_tokens)), replicas, progress)
    if as_json:
        print(*map(json.dumps, results), sep="\n")
    else:
        _draw(results)


def _draw(results: list[Figures]) -> None:
    first = results[0]
    out.print(f"Hit rates of {first['requests']:,} requests, {first['prompt_tokens']:,} tokens")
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
