"""Keeping what a diagnosis would need, at next to no cost to a request that asks for none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import numpy as np

from llamaprefix.cache.executor import Executor
from llamaprefix.core.branch import Handle
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.tree import Match
from llamaprefix.errors import ClosedError

T = TypeVar("T")

_MOST_PATHS = 32
_LOOK_BACK = 32  # tokens


class CacheView(Protocol):
    """What reports need of the manager. They hold a weak proxy, and so keep no cache alive."""

    executor: Executor
    forgettings: int  # it counts deletions and expiries

    def is_current(self, span: Span | None) -> bool: ...
    def read(self, look: Callable[[], T]) -> T: ...


class OtherPaths:
    """The paths that a prompt parted from. One is noted at once, since it may soon be evicted;
    the rest are read from the tree if they are asked for."""

    def __init__(self, manager: CacheView, handle: Handle) -> None:
        self.latest: list[Tokens] = []
        self._manager = manager
        self._namespace, self._graft = handle.namespace, handle.graft or 0
        self._forgettings = manager.forgettings
        self._tops: list[Span] = []
        self._length = 0

    def note(self, match: Match, root: Span | None) -> None:
        last, self._length = match.spans[-1] if match.spans else root, match.length
        if last is not None:
            self._tops = [last] if last.end > match.length else self._children(last)
        span = next(iter(self._tops), None)
        while span is not None:
            self.latest.append(span.tokens[max(0, match.length - span.start) :])
            span = next(iter(self._children(span)), None)

    def onward(self) -> list[Tokens]:
        def read() -> list[Tokens]:
            leaves = itertools.islice(self._leaves(self._tops), _MOST_PATHS)
            current = filter(self._manager.is_current, leaves)
            paths = [leaf.path_tokens()[self._length :] for leaf in current]
            if self._manager.forgettings == self._forgettings:
                paths.insert(0, np.concatenate(self.latest))
            return list(filter(len, paths))

        return self._read(read if self.latest else list)

    def just_before(self, prompt: Tokens) -> dict[int, list[Tokens]]:
        def read() -> dict[int, list[Tokens]]:
            forks = {}
            tree, matched = self._manager.executor.tree, prompt[: self._length]
            spans = tree.match(self._namespace, matched, (), self._graft).spans
            for fork, ours in itertools.pairwise(spans):
                if fork.end >= self._length - _LOOK_BACK and len(fork.children) > 1:
                    tops = [child for child in self._children(fork) if child is not ours]
                    leaves = itertools.islice(self._leaves(tops), _MOST_PATHS)
                    forks[fork.end] = [leaf.path_tokens()[fork.end :] for leaf in leaves]
            return forks

        return self._read(read)

    def _read(self, look: Callable[[], T]) -> T:
        try:
            return self._manager.read(look)
        except ReferenceError:
            raise ClosedError from None

    def _leaves(self, tops: list[Span]) -> Iterator[Span]:
        stack = [top for top in reversed(tops) if not top.removed]
        while stack:
            span = stack.pop()
            children = self._children(span)
            stack += reversed(children)
            if not children:
                yield span

    def _children(self, span: Span) -> list[Span]:
        """Those that may be quoted. A shared pin also bears the grafts of other namespaces."""
        recent = span.recent_children()
        return [child for child in recent if child.key >= 0 and child.namespace == self._namespace]
