"""Reading the tree into a picture. It shows what was used last, and counts the rest."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Span
from llamaprefix.insight.picture import Picture, Row

_MOST_ROWS, _MOST_CHILDREN, _MOST_NAMESPACES = 200, 12, 20
_TEXT_TOKENS, _TEXT_CHARACTERS, _FIRST_TURN_CHARACTERS = 1024, 72, 28
_ROLE = re.compile("(system|developer|user|human|assistant|model|tool|ipython):?", re.IGNORECASE)


def draw(
    manager: KVCacheManager, name_of: Callable[[str], str | None], *, text: bool, sees_all: bool
) -> Picture:
    """`name_of` gives the name to show for a namespace, or None if it is another's.

    Only a viewer who `sees_all` learns how much a shared pin is used.
    """
    tops = manager.state.tree.tops()
    shared = tops.pop(SHARED, [])
    named = [(name, spans) for each, spans in tops.items() if (name := name_of(each)) is not None]
    named.sort(key=lambda each: -max(span.used for span in each[1]))
    spans = [span for _, tops_of_one in named for top in tops_of_one for span in top.subtree()]
    blocks = {state for span in spans for state in (span.block, span.checkpoint) if state}
    summary = (
        f"Conversations: {sum(not span.children for span in spans):,}. "
        f"Tokens: {sum(len(span.tokens) for span in spans):,}, of which "
        f"{sum(len(span.tokens) for span in spans if span.seqs):,} are in the engine. "
        f"RAM: {sum(state.nbytes for state in blocks) / 1e6:,.1f} MB."
    )
    sections = [(f"namespace {name[:_TEXT_CHARACTERS]!r}", each) for name, each in named]
    sections = [("shared pins", shared)] * bool(shared) + sections[:_MOST_NAMESPACES]
    painter = _Painter(manager, text=text, sees_all=sees_all)
    rows: list[Row] = []
    for label, section in sections:
        rows.append(Row(branches="", label=label))
        rows += painter.rows(section, most=_MOST_ROWS // len(sections))
    if hidden := named[_MOST_NAMESPACES:]:
        count = sum(_conversations(each) for _, each in hidden)
        rows.append(Row(branches="", label=f"{count:,} more in {len(hidden):,} namespaces"))
    return Picture(summary, tuple(rows))


class _Painter:
    def __init__(self, manager: KVCacheManager, *, text: bool, sees_all: bool) -> None:
        self._seconds_since = manager.reporter.seconds_since
        self._generation = manager.writer.disk.generation if manager.writer else None
        self._pinned = set(manager.pins.tips())
        self._reader = manager.reporter.reader if text else None
        self._sees_all = sees_all
        self._room = 0

    def rows(self, tops: list[Span], most: int) -> list[Row]:
        self._room = most
        return list(self._below(tops, ""))

    def _below(self, spans: list[Span], indent: str) -> Iterator[Row]:
        """A row that says "more" counts the conversations that it stands for."""
        spans = sorted(spans, key=lambda span: (not span.refs, -span.used))
        for index, span in enumerate(spans):
            if index == _MOST_CHILDREN or self._room <= 0:
                yield Row(branches=f"{indent}└─ ", label=f"{_conversations(spans[index:]):,} more")
                return
            stretch = [span]
            while len(children := _children(stretch[-1])) == 1 and stretch[-1] not in self._pinned:
                stretch += children
            is_last = span is spans[-1]
            self._room -= 1
            yield self._row(stretch, indent + ("└─ " if is_last else "├─ "))
            yield from self._below(children, indent + ("   " if is_last else "│  "))

    def _row(self, stretch: list[Span], branches: str) -> Row:
        first, last = stretch[0], stretch[-1]
        is_open = self._sees_all or first.namespace != SHARED
        tiers = {
            "engine": is_open and any(span.seqs for span in stretch),
            "RAM": any(span.block for span in stretch),
            "disk": first.written == self._generation,
            "shifted": last.approximate,
        }
        return Row(
            branches=branches,
            label=f"{first.start:,} to {last.end:,}",
            tokens=last.end - first.start,
            tiers=tuple(name for name, holds in tiers.items() if holds),
            pinned=first.refs > 0,
            hits=first.hits if is_open else None,
            idle_seconds=self._seconds_since(first.used) if is_open else None,
            text="" if last.private else self._text(stretch),
        )

    def _text(self, stretch: list[Span]) -> str:
        """The starts of its first two turns, since the first is often the same in every chat."""
        if self._reader is None:
            return ""
        start, above = stretch[0].start, list(itertools.islice(stretch[0].ancestry(), 1, 4))
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        for span in reversed(above):  # a fork may lie in the middle of a character
            decoder.decode(self._reader.octets(span.tokens[-3:]))
        tokens = np.concatenate([s.tokens for s in stretch if s.start < start + _TEXT_TOKENS])
        turns = [_plain(decoder.decode(turn)) for turn in self._reader.turns(tokens)]
        first, *rest = [turn for turn in turns if turn and not _ROLE.fullmatch(turn)] or [
            " ".join(turns)
        ]
        text = f"{first[:_FIRST_TURN_CHARACTERS]} … {rest[0]}" if rest else first.strip()
        return f"'{text[:_TEXT_CHARACTERS]}'"


def _plain(text: str) -> str:
    shown = (char if char.isprintable() else " " for char in text[: 4 * _TEXT_CHARACTERS])
    return " ".join("".join(shown).split())


def _children(span: Span) -> list[Span]:
    return [child for child in span.children.values() if child.namespace == span.namespace]


def _conversations(tops: list[Span]) -> int:
    own = (span for top in tops for span in top.subtree() if span.namespace == top.namespace)
    return sum(not _children(span) for span in own)
