"""Printing results as Markdown."""

from __future__ import annotations

import itertools
import math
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
        " ({:.2f} to {:.2f}, {} pairs)".format(*_interval(spread), len(spread)) if spread else ""
    )
    wanted = f"at {'least' if at_least else 'most'} {bound:g}{unit}"
    print(f"- {what}: {value:.3f}{unit}{middle}, target {wanted}: {'met' if met else 'MISSED'}")
    sys.stdout.flush()
    return met


def _interval(ratios: Sequence[float]) -> tuple[float, float]:
    """A 95% confidence interval of the median, by the sign test. Below six pairs, the range."""
    ordered, count = sorted(ratios), len(ratios)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    cut = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return ordered[cut], ordered[-1 - cut]
