"""The lock round the KV cache manager."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from llamaprefix import forking
from llamaprefix.errors import ReentrantCall

T = TypeVar("T")


class CacheLock:
    """Lets one operation at a time use the cache, even within one thread.

    A signal handler or a finalizer can run in the middle of an operation, on its thread, where a
    re-entrant lock alone would let it in. `run` refuses such a call.

    Hold `mutex` itself to keep other threads out across several operations.
    """

    def __init__(self) -> None:
        self.mutex = forking.fork_safe_lock(forking.Order.CACHE)
        self.is_held_here: Callable[[], bool] = self.mutex._is_owned  # type: ignore[attr-defined]
        self._waiters: set[object] = set()
        self.is_busy = False
        forking.reset_after_fork(self)

    def interrupts_an_operation(self) -> bool:
        """Whether the caller is a signal handler or a finalizer that runs inside `run`."""
        return self.is_busy and self.is_held_here()

    def run(self, operation: Callable[[], T]) -> T:
        if self.interrupts_an_operation():
            raise ReentrantCall
        # Each `finally` starts with a step that no KeyboardInterrupt can come before.
        try:
            self._waiters.add(operation)
            with self.mutex:
                self._waiters.discard(operation)
                try:
                    self.is_busy = True
                    return operation()
                finally:
                    self.is_busy = False
        finally:
            self._waiters.discard(operation)

    def acquire(self) -> None:
        """Take `mutex`, as a waiter whom `is_wanted` knows of."""
        waiter = object()
        try:
            self._waiters.add(waiter)
            self.mutex.acquire()
        finally:
            self._waiters.discard(waiter)

    def is_wanted(self) -> bool:
        """Whether another thread is waiting for it."""
        return bool(self._waiters or forking.forks_waiting)

    def after_fork(self) -> None:
        self._waiters.clear()
