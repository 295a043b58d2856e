"""The benchmark's command line."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import (
    answers,
    batching,
    chart,
    counts,
    disk,
    drafts,
    eviction,
    explaining,
    images,
    kernels,
    lookahead,
    loop,
    overhead,
    peers,
    quality,
    replicas,
    splicing,
    transfers,
)
from benchmarks.contestant import EXAMPLE_SERVER, LLAMA_SERVER, OUR_SERVER, Setup
from benchmarks.race import apart
from benchmarks.shaped import SHAPES, shaped_model
from llamaprefix.testing import smollm2

# Each yields, for each of its targets, whether it was met.
_PARTS: dict[str, Callable[[Setup], Iterable[bool] | None]] = {
    "batching": batching.throughput,
    "loop": loop.many_users,
    "parallel": batching.sizes,
    "lone": batching.lone_caller,
    "burst": batching.burst,
    "gap": batching.worst_gap,
    "kernels": kernels.flash_against_plain,
    "cells": kernels.order_of_cells,
    "lookahead": lookahead.everything,
    "token": overhead.each_token,
    "planning": lambda _: overhead.planning(),
    "tokenizing": overhead.tokenizing,
    "traffic": lambda _: eviction.on_other_traffic(),
    "replicas": lambda _: replicas.routers(),
    "disk": disk.cost_of_writing,
    "index": lambda _: disk.growth_of_the_index(),
    "kinds": lambda _: counts.every_kind(),
    "full": lambda _: counts.full_context(),
    "shift": lambda setup: quality.cost_of_shift(setup.model),
    "answers": lambda _: answers.after_an_edit(),
    "deterministic": quality.cost_of_determinism,
}
_OF_TRACE: dict[str, Callable[[Path], Iterable[bool] | None]] = {
    "eviction": eviction.on_a_trace,
    "fleets": replicas.fleets,
}
_OF_LOG: dict[str, Callable[[Setup, Path, Path | None], Iterable[bool]]] = {
    "explain": lambda _, log, __: explaining.against_a_real_run(log),
    "drafts": lambda setup, log, _: drafts.against_no_drafts(setup, log),
    "drafts-replay": lambda _, log, server: drafts.replay(log, server),
    "splice-race": splicing.against_llama_server,
    "splice-quality": lambda _, log, __: splicing.against_cold(log),
    "drafts-race": drafts.against_llama_server,
}
_OF_SERVER = {
    "loop-race": loop.against_llama_server,
    "images": images.follow_ups,
    "transfers": transfers.over_rpc,
}
_NAMES = (
    f"peers ({', '.join(peers.catalogue(Path()))}), "
    f"{', '.join([*_OF_SERVER, *_PARTS, *_OF_TRACE, *_OF_LOG])}; and gpu, if it is named"
)


def _file(meaning: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=meaning)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {_NAMES}.")] = None,
    model: Annotated[Path | None, _file("For all but peers and gpu. Default: SmolLM2.")] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(SHAPES)}. Default: 135m for peers; 1b and 8b for gpu."
        ),
    ] = None,
    llama_server: Annotated[Path | None, _file("The llama-server program.")] = None,
    example_server: Annotated[Path | None, _file("examples/server/server.py.")] = None,
    agent_log: Annotated[Path | None, _file("Agent runs, as JSONL with messages.")] = None,
    trace: Annotated[Path | None, _file("A trace in Mooncake's format.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Race only this contestant.")] = None,
    flash: Annotated[bool | None, typer.Option(help="For peers. Default: try both.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the peers' results here.")] = None,
) -> None:
    """Print the results as Markdown. The exit status is 1 if a target was missed."""
    catalogue = peers.catalogue(agent_log)
    known = [*catalogue, *_OF_SERVER, *_PARTS]
    known += [*(_OF_TRACE if trace else ()), *(_OF_LOG if agent_log else ())]
    names = [name for part in parts or known for name in (catalogue if part == "peers" else [part])]
    for name in names:
        if name not in (*known, "gpu"):
            raise typer.BadParameter(f"{name!r} is no part, or needs a file that was not given")
    if shape is not None and shape not in SHAPES:
        raise typer.BadParameter(f"{shape!r} is no shape")
    # These parts write their own models, so nothing is downloaded for them.
    is_shaped = set(names) <= {*catalogue, "gpu", "loop", "loop-race", "transfers"}
    setup = Setup(model=model or (apart(shaped_model, "toy") if is_shaped else apart(smollm2)))
    given = dict.fromkeys(peers.SERVER_PEERS, llama_server) | {EXAMPLE_SERVER: example_server}
    programs = {
        n: path.resolve()
        for n, path in given.items()
        if path and peers.starts(n, path.resolve(), setup)
    }

    def field(shape: str, keys: str = "f16") -> peers.Field:
        own = replace(setup, model=apart(shaped_model, shape), n_ctx=4096, keys=keys)
        return peers.Field(own, programs, only or [], (False, True) if flash is None else (flash,))

    met: list[bool] = []
    records = {}
    for name in names:
        if name in catalogue:
            records[catalogue[name].title], targets = peers.run(
                catalogue[name], field(shape or "135m")
            )
            met += targets
            if picture is not None:
                chart.draw(records, picture)
        elif name == "gpu":
            for size, keys in itertools.product(
                [shape] if shape else ["1b", "8b"], ["f16", "q8_0"]
            ):
                print(f"\n## The {size} shape, with {keys} keys")
                servers = replace(field(size, keys), only=only or [*programs, OUR_SERVER])
                met += (each for w in peers.for_a_gpu() for each in peers.run(w, servers)[1])
        elif name in _OF_SERVER:
            met += _OF_SERVER[name](setup, programs.get(LLAMA_SERVER))
        elif trace and name in _OF_TRACE:
            met += _OF_TRACE[name](trace) or ()
        elif agent_log and name in _OF_LOG:
            met += _OF_LOG[name](setup, agent_log, programs.get(LLAMA_SERVER))
        else:
            met += _PARTS[name](setup) or ()
    raise typer.Exit(0 if all(met) else 1)


if __name__ == "__main__":
    typer.run(main)
