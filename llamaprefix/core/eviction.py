"""What to give up when the RAM budget is reached."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import Protocol

from llamaprefix.core.span import Span


class Policy(Protocol):
    def rank(self, span: Span) -> float:
        """The leaf with the lowest rank is evicted first."""


class FavourChats:
    """Least recently used, but a chat that has come back counts as newer, a dead tail as older."""

    REQUESTS_PER_TURN = 500
    MOST_TURNS = 3

    def rank(self, span: Span) -> float:
        turns = -1 if span.dead else min(span.turns, self.MOST_TURNS)
        return span.used + turns * self.REQUESTS_PER_TURN


class Candidates:
    """Spans in order of a key that may grow, and that may stop being eligible, while they wait."""

    def __init__(self, key: Callable[[Span], float], eligible: Callable[[Span], bool]) -> None:
        self._key = key
        self._eligible = eligible
        self._heap: list[tuple[float, int, Span]] = []
        self._order = itertools.count()
        self._compact_at = 64

    def offer(self, span: Span) -> None:
        """Call it when a span becomes eligible, or its key falls."""
        if self._eligible(span):
            heapq.heappush(self._heap, self._entry(span))
        if len(self._heap) > self._compact_at:
            waiting = dict.fromkeys(entry[2] for entry in self._heap)
            self._heap = sorted(map(self._entry, filter(self._eligible, waiting)))
            self._compact_at = 2 * len(self._heap) + 64

    def lowest(self) -> Span | None:
        while self._heap:
            key, _, span = self._heap[0]
            if not self._eligible(span):
                heapq.heappop(self._heap)
            elif key != self._key(span):
                heapq.heapreplace(self._heap, self._entry(span))
            else:
                return span
        return None

    def _entry(self, span: Span) -> tuple[float, int, Span]:
        return self._key(span), next(self._order), span


def is_evictable_leaf(span: Span) -> bool:
    return span.block is not None and not (span.children or span.seqs or span.refs)


def has_spare_checkpoint(span: Span) -> bool:
    """A pin or a running plan needs only the checkpoint at its own end."""
    if span.checkpoint is None or not span.checkpoint.spare:
        return False
    return not span.refs or span.refs == sum(child.refs for child in span.children.values())


def live_children(span: Span) -> int:
    return sum(not child.dead for child in span.children.values())


def checkpoint_worth(span: Span) -> float:
    """Tokens saved per byte: the way from the checkpoint before, for each path that parts here."""
    assert span.checkpoint is not None
    before = next((s.end for s in span.ancestry() if s.checkpoint and s is not span), 0)
    return (span.end - before) * max(1, live_children(span)) / span.checkpoint.nbytes


def tail_worth(leaf: Span) -> float:
    """Tokens saved per byte by the part of a leaf's path that no other path shares."""
    if leaf.dead or leaf.checkpoint is None:
        return 0.0
    tail = list(itertools.takewhile(lambda span: len(span.children) < 2, leaf.ancestry()))
    saved = {state for span in tail for state in (span.block, span.checkpoint) if state}
    return (leaf.end - tail[-1].start) / sum(state.nbytes for state in saved)
