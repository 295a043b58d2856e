"""Reading the tree into a picture. It shows what was used last, and counts the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.span import Span
from llamaprefix.insight.picture import Picture, Row

_MOST_ROWS, _MOST_CHILDREN, _MOST_NAMESPACES = 200, 12, 20
_TEXT_TOKENS, _TEXT_CHARACTERS = 80, 60


def draw(manager: KVCacheManager, name_of: Callable[[str], str | None], *, text: bool) -> Picture:
    """`name_of` gives the name to show for a namespace, or None if it is another's."""
    roots = [
        (name, root)
        for namespace, root in manager.state.tree.roots.items()
        if (name := name_of(namespace)) is not None and root.children
    ]
    roots.sort(key=lambda each: -next(each[1].recent_children()).used)
    spans = [span for _, root in roots for span in root.subtree()]
    blocks = {state for span in spans for state in (span.block, span.checkpoint) if state}
    summary = (
        f"Conversations: {sum(not span.children for span in spans):,}. "
        f"Tokens: {sum(len(span.tokens) for span in spans):,}, of which "
        f"{sum(len(span.tokens) for span in spans if span.seqs):,} are in the engine. "
        f"RAM: {sum(state.nbytes for state in blocks) / 1e6:,.1f} MB."
    )
    painter = _Painter(manager, text=text)
    shown = roots[:_MOST_NAMESPACES]
    rows: list[Row] = []
    for name, root in shown:
        rows.append(Row(branches="", label=f"namespace {name[:_TEXT_CHARACTERS]!r}"))
        below = painter.below(root, "")
        rows += itertools.islice(below, _MOST_ROWS // len(shown))
        if next(below, None) is not None:
            rows.append(Row(branches="└─ ", label="and more"))
    if len(roots) > len(shown):
        rows.append(Row(branches="", label=f"{len(roots) - len(shown):,} more namespaces"))
    return Picture(summary, tuple(rows))


class _Painter:
    def __init__(self, manager: KVCacheManager, *, text: bool) -> None:
        self._seconds_since = manager.reporter.seconds_since
        self._generation = manager.writer.disk.generation if manager.writer else None
        self._pinned = set(manager.pins.tips())
        self._text = manager.reporter.reader.text if text else None

    def below(self, parent: Span, indent: str) -> Iterator[Row]:
        children = sorted(parent.children.values(), key=lambda span: (not span.refs, -span.used))
        shown, hidden = children[:_MOST_CHILDREN], len(children[_MOST_CHILDREN:])
        for child in shown:
            stretch = [child]
            while len(stretch[-1].children) == 1 and stretch[-1] not in self._pinned:
                stretch += stretch[-1].children.values()
            is_last = child is shown[-1] and not hidden
            yield self._row(stretch, indent + ("└─ " if is_last else "├─ "))
            yield from self.below(stretch[-1], indent + ("   " if is_last else "│  "))
        if hidden:
            yield Row(branches=f"{indent}└─ ", label=f"{hidden:,} more")

    def _row(self, stretch: list[Span], branches: str) -> Row:
        first, last = stretch[0], stretch[-1]
        tiers = {
            "engine": any(span.seqs for span in stretch),
            "RAM": any(span.block for span in stretch),
            "disk": first.written == self._generation,
            "shifted": last.approximate,
        }
        text = ""
        if self._text is not None and not last.private:
            tokens = np.concatenate([span.tokens for span in stretch[:_TEXT_TOKENS]])
            text = repr(self._text(tokens[:_TEXT_TOKENS])[:_TEXT_CHARACTERS])
        return Row(
            branches=branches,
            label=f"{first.start:,} to {last.end:,}",
            tokens=last.end - first.start,
            tiers=tuple(name for name, holds in tiers.items() if holds),
            pinned=first.refs > 0,
            hits=first.hits,
            idle_seconds=self._seconds_since(first.used),
            text=text,
        )
