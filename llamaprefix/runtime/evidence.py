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
_LOOK_BACK = 32  # tokens


class OtherPaths:
    """The paths that a prompt parted from. One is noted at once, since it may soon be evicted;
    the rest are read from the tree if they are asked for."""

    def __init__(self, guard: Guard, namespace: str) -> None:
        self.latest: list[Tokens] = []
        self._guard = weakref.ref(guard)
        self._namespace, self._forgettings = namespace, guard.forgettings
        self._tops: list[Span] = []
        self._length = 0

    def note(self, match: Match, root: Span | None) -> None:
        last, self._length = match.spans[-1] if match.spans else root, match.length
        if last is not None:
            self._tops = [last] if last.end > match.length else _public_children(last)
        span = next(iter(self._tops), None)
        while span is not None:
            self.latest.append(span.tokens[max(0, match.length - span.start) :])
            span = next((child for child in span.recent_children() if child.key >= 0), None)

    def onward(self) -> list[Tokens]:
        guard = self._open_guard()
        if not self.latest:
            return []
        with guard.lock:
            leaves = filter(guard.is_current, itertools.islice(_leaves(self._tops), _MOST_PATHS))
            paths = [leaf.path_tokens()[self._length :] for leaf in leaves]
        if guard.forgettings == self._forgettings:
            paths.insert(0, np.concatenate(self.latest))
        return list(filter(len, paths))

    def just_before(self, prompt: Tokens) -> dict[int, list[Tokens]]:
        guard, forks = self._open_guard(), {}
        with guard.lock:
            spans = guard.executor.tree.match(self._namespace, prompt[: self._length]).spans
            for fork, ours in itertools.pairwise(spans):
                if fork.end >= self._length - _LOOK_BACK and len(fork.children) > 1:
                    tops = [child for child in _public_children(fork) if child is not ours]
                    leaves = itertools.islice(_leaves(tops), _MOST_PATHS)
                    forks[fork.end] = [leaf.path_tokens()[fork.end :] for leaf in leaves]
        return forks

    def _open_guard(self) -> Guard:
        if (guard := self._guard()) is None or guard.closed:
            raise ClosedError
        return guard


def _leaves(tops: list[Span]) -> Iterator[Span]:
    stack = [top for top in reversed(tops) if not top.removed]
    while stack:
        span = stack.pop()
        children = _public_children(span)
        stack += reversed(children)
        if not children:
            yield span


def _public_children(span: Span) -> list[Span]:
    return [child for child in span.recent_children() if child.key >= 0]
