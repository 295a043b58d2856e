"""Freeing the model only when no call is using it."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from llamaprefix import forking
from llamaprefix.errors import ClosedError

P = ParamSpec("P")
T = TypeVar("T")


class Lifetime:
    """Every use of the model goes through `use`. `close` frees it once the last has ended."""

    def __init__(self) -> None:
        self.freed = False
        self.users: set[object] = set()
        self._free: Callable[[], None] | None = None
        self._freeing = forking.fork_safe_lock()

    def use(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """It is no context manager, since Ctrl-C can come before the first line of `__exit__`."""
        user = object()
        try:
            self.users.add(user)
            if self._free is not None:
                raise ClosedError
            return work(*args, **kwargs)
        finally:
            self.users.discard(user)
            if self._free is not None and not self.freed:
                self.close(self._free)

    def close(self, free: Callable[[], None]) -> None:
        """`free` may be called again, if an interrupt cut it short."""
        self._free = free
        with self._freeing:
            if not self.users:
                self.freed = True
                free()
