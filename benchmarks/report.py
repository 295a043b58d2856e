"""Printing results as Markdown, ready for docs/benchmarks.md."""

from __future__ import annotations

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
    low, _, high = quantiles(seconds)
    return f"{median(seconds) * 1000:,.0f} ({low * 1000:,.0f} to {high * 1000:,.0f})"


def target(what: str, ratio: float, most: float) -> bool:
    met = ratio <= most
    print(
        f"- {what}: {ratio:.3f}x, target at most {most}x: {'met' if met else 'MISSED'}", flush=True
    )
    return met
