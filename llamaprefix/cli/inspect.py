"""`llamaprefix inspect`: what the cache can do for one model, and at what cost."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cli import hub
from llamaprefix.cli.options import ModelName
from llamaprefix.cli.output import failing_as, out, printable
from llamaprefix.config import CacheConfig, parse_size
from llamaprefix.core.span import BLOCK_TOKENS, SPAN_BYTES, block_bytes
from llamaprefix.dropin.llama import Llama, model_of
from llamaprefix.engine.costs import measure_costs
from llamaprefix.model.sizing import Fit
from llamaprefix.model.tuning import placement_in_words, tune

_CHECKPOINT_EVERY = 1024
_REUSED = {
    "dense": "any prefix, to the token",
    "swa": "up to a checkpoint, or to the token while the engine still has that window",
    "recurrent": "up to a checkpoint, or the end of a chat that is in the engine",
    "whole sequences": "up to a checkpoint, which is a copy of all before it",
    "hybrid": "up to a checkpoint, or the end of a chat that is in the engine",
}


def inspect(
    model: ModelName,
    ram: Annotated[str, typer.Option(help="The budget to count tokens for.")] = "2GiB",
    n_ctx: Annotated[int | None, typer.Option(help="As for serve.", min=1)] = None,
    n_gpu_layers: Annotated[int | None, typer.Option(help="As for serve.", min=-1)] = None,
    plan_only: Annotated[bool, typer.Option("--plan", help="Stop before reading weights.")] = False,
) -> None:
    """Show how `serve` would fit a model, its kind of memory, and what a RAM budget holds."""
    with failing_as(f"can't inspect {printable(model)}"):
        budget = parse_size("--ram", ram)
        path, config = str(hub.find(model).model), CacheConfig(tune=True, ram=ram)
        given = {"n_ctx": n_ctx, "n_gpu_layers": n_gpu_layers, "verbose": False}
        _show(_plan(tune(path, config, given).fit))
        if plan_only:
            return
        llm = Llama(path, n_ctx=256, prefix_cache={"shift": True}, verbose=False)
    with closing(llm):
        facts = {"Architecture": printable(llm.metadata.get("general.architecture"))}
        if (loaded := model_of(llm)) is None:
            facts["Reused"] = "only what stock reuses: this kind of memory is not cached"
        else:
            facts |= _facts(loaded.manager, budget, ram)
    _show(facts)


def _show(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, min_width=len("Per checkpoint"))
    for name, value in facts.items():
        table.add_row(name, value)
    out.print(table)


def _plan(fit: Fit) -> dict[str, str]:
    gpu_layers, cpu_experts = fit.placement
    on_gpu = f"{decimal(fit.gpu_bytes)} of GPU memory, and " if gpu_layers else ""
    return {
        "Runs on": placement_in_words(gpu_layers, fit.n_layers, len(cpu_experts)),
        "Context": f"{fit.n_ctx:,} tokens, in a pool of {fit.pool:,} for {fit.parallel} at once",
        "Takes": f"{on_gpu}{decimal(fit.host_bytes)} of the host's memory, beside --ram",
    }


def _facts(manager: KVCacheManager, budget: int, ram: str) -> dict[str, str]:
    assert manager.splicer is not None
    memory, rotation = manager.memory, manager.splicer.rotation
    costs = measure_costs(manager.engine, memory)
    block = block_bytes(costs.token_bytes * BLOCK_TOKENS, BLOCK_TOKENS) + SPAN_BYTES
    tokens = int(budget / (block / BLOCK_TOKENS + costs.checkpoint_bytes / _CHECKPOINT_EVERY))
    window = memory.window_size
    checkpoints = memory.needs_checkpoints
    return {
        "Memory": memory.name + (f", with a window of {window:,} tokens" if window else ""),
        "Reused": _REUSED[memory.name],
        "Per token": f"{decimal(costs.token_bytes)} with F16 keys and values",
        "Per checkpoint": decimal(costs.checkpoint_bytes) if checkpoints else "none are needed",
        "Shift": f"no: {rotation}"
        if isinstance(rotation, str)
        else "yes, unless keys are quantised",
        f"{ram.strip()} holds": f"{tokens:,} tokens"
        + (f", with a checkpoint every {_CHECKPOINT_EVERY:,}" if checkpoints else ""),
    }
