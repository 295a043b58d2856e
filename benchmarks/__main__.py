"""The benchmark's command line."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import counts, disk, quality, speed, workloads
from llamaprefix.testing import smollm2


class Part(StrEnum):
    INTERLEAVED = auto()
    SIDE = auto()
    NO_REUSE = "no-reuse"
    KINDS = auto()
    FULL = auto()
    SHIFT = auto()
    DETERMINISTIC = auto()
    RESTART = auto()
    DISK = auto()
    INDEX = auto()


def _run(part: Part, model: Path | None) -> Iterable[bool]:
    """Yields, for each of the part's targets, whether it was met."""
    if part is Part.KINDS:
        return counts.every_kind()
    if part is Part.FULL:
        return counts.full_context()
    if part is Part.INDEX:
        return disk.growth_of_the_index()
    model = model or smollm2()
    if part is Part.RESTART:
        return disk.after_a_restart(model)
    if part is Part.DISK:
        return disk.cost_of_writing(model)
    if part is Part.SHIFT:
        quality.cost_of_shift(model)
    elif part is Part.DETERMINISTIC:
        speed.cost_of_determinism(model)
    else:
        title, workload = {
            Part.INTERLEAVED: ("Interleaved users", workloads.interleaved),
            Part.SIDE: ("Side requests", workloads.side_requests),
            Part.NO_REUSE: ("No reuse", workloads.no_reuse),
        }[part]
        requests = list(workload(workloads.Script(model)))
        return speed.against_peers(title, model, requests, reuse=part is not Part.NO_REUSE)
    return ()


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="Default: all of them.")] = None,
    model: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Default: SmolLM2.")
    ] = None,
) -> None:
    """Print the results as Markdown. The exit status is 1 if a target was missed."""
    met = [each for part in parts or Part for each in _run(part, model)]
    raise typer.Exit(0 if all(met) else 1)


if __name__ == "__main__":
    typer.run(main)
