"""What to give up when the RAM budget is reached."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from operator import attrgetter

from llamaprefix.core.policy import Policy, Rank
from llamaprefix.core.span import Span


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


class Leaves:
    """The leaves that may be evicted. Ranks change as they age, but not their order in a group."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._groups: dict[int, Candidates] = {}
        self._last: tuple[int, Rank, Candidates] | None = None

    def offer(self, span: Span) -> None:
        if (group := _group(span)) not in self._groups:
            self._groups[group] = Candidates(
                attrgetter("used"), lambda span: is_evictable_leaf(span) and _group(span) == group
            )
        self._groups[group].offer(span)
        if span.dead:
            self._last = None

    def lowest(self) -> Span | None:
        rank = self._policy.rank
        if self._last is not None:  # the rest of a path goes without a look at the other groups
            now, last, group = self._last
            if now == self._policy.now and (span := group.lowest()) and rank(span) <= last:
                return span
        span = min(
            filter(None, map(Candidates.lowest, self._groups.values())), key=rank, default=None
        )
        self._last = (self._policy.now, rank(span), self._groups[_group(span)]) if span else None
        return span


def _group(span: Span) -> int:
    return -1 if span.dead else span.group


def is_evictable_leaf(span: Span) -> bool:
    return span.block is not None and not (span.children or span.seqs or span.refs)


def has_spare_checkpoint(span: Span) -> bool:
    """A pin or a running plan needs only the checkpoint at its own end."""
    if span.checkpoint is None or not span.checkpoint.spare:
        return False
    return not span.refs or span.refs == sum(child.refs for child in span.children.values())


def live_children(span: Span) -> int:
    return len(span.children) - sum(child.dead for child in span.recent_children())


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
