"""The benchmark's command line."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import (
    batching,
    chart,
    counts,
    disk,
    drafts,
    eviction,
    explaining,
    images,
    lookahead,
    loop,
    overhead,
    peers,
    quality,
    replicas,
)
from benchmarks.contestant import EXAMPLE_SERVER, LLAMA_SERVER, Setup
from llamaprefix.testing import smollm2

# Each yields, for each of its targets, whether it was met.
_PARTS: dict[str, Callable[[Setup], Iterable[bool] | None]] = {
    "batching": batching.throughput,
    "parallel": batching.sizes,
    "lone": batching.lone_caller,
    "burst": batching.burst,
    "gap": batching.worst_gap,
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
    "drafts-race": drafts.against_llama_server,
}
_OF_SERVER = {"loop": loop.many_users, "images": images.follow_ups}  # with llama-server, if given
_NAMES = (
    f"peers ({', '.join(peers.catalogue(Path()))}), "
    f"{', '.join([*_OF_SERVER, *_PARTS, *_OF_TRACE, *_OF_LOG])}"
)


def _file(meaning: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=meaning)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {_NAMES}.")] = None,
    model: Annotated[Path | None, _file("Default: SmolLM2.")] = None,
    llama_server: Annotated[Path | None, _file("The llama-server program.")] = None,
    example_server: Annotated[Path | None, _file("examples/server/server.py.")] = None,
    agent_log: Annotated[Path | None, _file("Agent runs, as JSONL with messages.")] = None,
    trace: Annotated[Path | None, _file("A trace in Mooncake's format.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Race only this contestant.")] = None,
    both: Annotated[bool, typer.Option(help="Try all with flash attention and without.")] = False,
    picture: Annotated[Path | None, typer.Option(help="Draw the peers' results here.")] = None,
) -> None:
    """Print the results as Markdown. The exit status is 1 if a target was missed."""
    catalogue = peers.catalogue(agent_log)
    known = [*catalogue, *_OF_SERVER, *_PARTS]
    known += [*(_OF_TRACE if trace else ()), *(_OF_LOG if agent_log else ())]
    names = [name for part in parts or known for name in (catalogue if part == "peers" else [part])]
    for name in names:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is no part, or needs a file that was not given")
    setup = Setup(model=model or smollm2())
    given = dict.fromkeys(peers.SERVER_PEERS, llama_server) | {EXAMPLE_SERVER: example_server}
    programs = {
        n: path.resolve()
        for n, path in given.items()
        if path and peers.starts(n, path.resolve(), setup)
    }
    field = peers.Field(setup, programs, only or [], both)

    met: list[bool] = []
    records = {}
    for name in names:
        if name in catalogue:
            records[catalogue[name].title], targets = peers.run(catalogue[name], field)
            met += targets
            if picture is not None:
                chart.draw(records, picture)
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
