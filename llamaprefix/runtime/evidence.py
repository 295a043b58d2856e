"""Keeping what a diagnosis would need, at next to no cost to a request that asks for none."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator

import numpy as np

from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.tree import Match
from llamaprefix.errors import ClosedError
from llamaprefix.runtime.guard import Guard

_MOST_PATHS = 32


class OtherPaths:
    """The paths that a prompt parted from. One is noted at once, since it may soon be evicted;
    the rest are read from the tree if they are asked for."""

    def __init__(self, guard: Guard, namespace: str, match: Match) -> None:
        self._guard = weakref.ref(guard)
        self._length, self._forgettings = match.length, guard.forgettings
        last = match.spans[-1] if match.spans else guard.executor.tree.roots.get(namespace)
        self._tops: list[Span] = []
        if last is not None:
            self._tops = [last] if last.end > match.length else _public_children(last)
        self.latest: list[Tokens] = []
        span = next(iter(self._tops), None)
        while span is not None:
            self.latest.append(span.tokens[max(0, match.length - span.start) :])
            span = next((child for child in span.recent_children() if child.key >= 0), None)

    def __call__(self) -> list[Tokens]:
        if (guard := self._guard()) is None or guard.closed:
            raise ClosedError
        if not self.latest:
            return []
        with guard.lock:
            leaves = filter(guard.is_current, itertools.islice(self._leaves(), _MOST_PATHS))
            paths = [leaf.path_tokens()[self._length :] for leaf in leaves]
        if guard.forgettings == self._forgettings:
            paths.insert(0, np.concatenate(self.latest))
        return list(filter(len, paths))

    def _leaves(self) -> Iterator[Span]:
        stack = [top for top in reversed(self._tops) if not top.removed]
        while stack:
            span = stack.pop()
            children = _public_children(span)
            stack += reversed(children)
            if not children:
                yield span


def _public_children(span: Span) -> list[Span]:
    return [child for child in span.recent_children() if child.key >= 0]
