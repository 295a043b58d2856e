"""Printing results as Markdown."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from statistics import median, quantiles

from rich.console import Console

notes = Console(stderr=True)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{v:,}" if isinstance(v, int) else str(v) for v in row) + " |")
    print(flush=True)


def milliseconds(seconds: Sequence[float]) -> str:
    """The median, and the middle half."""
    low, _, high = quantiles(seconds, method="inclusive")
    return f"{median(seconds) * 1000:,.0f} ({low * 1000:,.0f} to {high * 1000:,.0f})"


def target(
    what: str,
    value: float,
    bound: float,
    spread: Sequence[float] = (),
    *,
    at_least: bool = False,
    unit: str = "x",
) -> bool:
    met = value >= bound if at_least else value <= bound
    middle = (
        " ({0:.2f} to {2:.2f})".format(*quantiles(spread, method="inclusive")) if spread else ""
    )
    wanted = f"at {'least' if at_least else 'most'} {bound:g}{unit}"
    print(f"- {what}: {value:.3f}{unit}{middle}, target {wanted}: {'met' if met else 'MISSED'}")
    sys.stdout.flush()
    return met
