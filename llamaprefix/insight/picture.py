"""A picture of the cache: the tree of conversations, for a terminal, a notebook or a page."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jinja2

_BAR_CHARACTERS = 16
_HEADINGS = ("Conversation", "Tokens", "", "Tier", "Hits", "Last used")


@dataclass(frozen=True, kw_only=True)
class Row:
    """A stretch of tokens without a fork, or the heading of a namespace, or a count of the rest."""

    branches: str  # the lines of the tree to its left
    label: str
    tokens: int = 0
    tiers: tuple[str, ...] = ()
    pinned: bool = False
    hits: int | None = None  # None where the use is not the viewer's to know
    idle_seconds: float | None = None
    text: str = ""

    def cells(self) -> tuple[str, str, str, str]:
        if not self.tokens:
            return "", "", "", ""
        tiers = ", ".join((*self.tiers, *(["pinned"] if self.pinned else [])))
        use = ("", "") if self.hits is None else (f"{self.hits:,}", _ago(self.idle_seconds))
        return f"{self.tokens:,}", tiers, *use


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "earlier"
    if seconds < 10:
        return "just now"
    return f"{seconds // 10 * 10:.0f} s ago" if seconds < 120 else f"{seconds // 60:,.0f} min ago"


@dataclass(frozen=True, repr=False)
class Picture:
    """Print it, or leave it as a notebook cell's value."""

    _summary: str
    _rows: tuple[Row, ...]

    def __repr__(self) -> str:
        table: list[tuple[str, ...]] = [(*_HEADINGS, "")]
        for row in self._rows:
            tokens, *rest = row.cells()
            bar = "█" * round(_BAR_CHARACTERS * self._share(row) + 0.49)
            table.append((row.branches + row.label, tokens, bar, *rest, row.text))
        widths = [max(len(line[column]) for line in table) for column in range(len(table[0]))]
        lines = (
            "  ".join(f"{c:{side}{w}}" for c, side, w in zip(line, "<><<><<", widths, strict=True))
            for line in table
        )
        return "\n".join([self._summary, *(line.rstrip() for line in lines if self._rows)])

    def _repr_html_(self) -> str:
        return _template().render(
            summary=self._summary, rows=self._rows, share=self._share, headings=_HEADINGS
        )

    def _share(self, row: Row) -> float:
        return row.tokens / self._most

    @functools.cached_property
    def _most(self) -> int:
        return max([1, *(row.tokens for row in self._rows)])


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("llamaprefix.insight", ".")
    return jinja2.Environment(loader=loader, autoescape=True).get_template("picture.html")
