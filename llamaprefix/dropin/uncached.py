"""A model that the cache can't serve runs stock's code, for one request at a time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from llamaprefix import forking
from llamaprefix.engine.lifetime import Lifetime


@dataclass(eq=False)
class _Turn:
    stream: Any = None  # while it is open
    is_endless: bool = False
    unread: deque[Any] = field(default_factory=deque)
    error: Exception | None = None


class OneAtATime:
    """Lets threads and streams share a context that holds one request's state.

    A call holds the lock while it runs, and a stream while it is advanced. Before a request uses
    the context, it runs any stream that is open on it to its end, and keeps the chunks for that
    stream's reader. So a reader that is slow, or gone, blocks nobody. Any thread may call it.
    """

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._lock = forking.fork_safe_lock(forking.Order.CACHE)
        self._running: _Turn | None = None  # in the thread that has the lock
        self._owner: _Turn | None = None  # of the context's state

    def call(self, work: Callable[[], Any], *, is_lazy: bool, is_endless: bool = False) -> Any:
        """`is_lazy` says that `work` itself leaves the context alone. It may return a stream."""
        with self._lock:
            request = self._running or _Turn(is_endless=is_endless)
            if not is_lazy:
                self._take_context(request)
            if request is self._running:
                return work()
            if not isinstance(result := self._run(request, work), Iterator):
                return result
            request.stream = result
            reader = self._read(request)
            next(reader)  # only a started generator runs its `finally` when it is dropped
            return reader

    def _read(self, request: _Turn) -> Generator[Any, Any, None]:
        try:
            sent = yield
            while True:
                if not request.unread:
                    with self._lock:
                        if request.stream is not None and not request.unread:
                            self._take_context(request)
                            self._advance(request, sent)
                if not request.unread:
                    break
                sent = yield request.unread.popleft()
        finally:
            request.stream = None
        if request.error is not None:
            raise request.error

    def _take_context(self, request: _Turn) -> None:
        while (owner := self._owner) and owner is not request and owner.stream is not None:
            if owner.is_endless:
                break
            self._advance(owner, None)
        self._owner = request

    def _advance(self, request: _Turn, sent: object) -> None:
        if (stream := request.stream) is None:  # its reader has just dropped it
            return
        try:
            with contextlib.suppress(StopIteration):
                step = (lambda: stream.send(sent)) if sent is not None else stream.__next__
                request.unread.append(self._run(request, step))
                return
        except Exception as error:
            request.error = error
        request.stream = None

    def _run(self, request: _Turn, work: Callable[[], Any]) -> Any:
        outer = self._running
        try:
            self._running = request
            return self._lifetime.use(work)
        finally:
            self._running = outer
