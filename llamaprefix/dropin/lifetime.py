"""Freeing the model only when no call is using it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from llamaprefix.errors import ClosedError


class Lifetime:
    """Enter it round any use of the model. `close` frees it once the last use has ended."""

    def __init__(self) -> None:
        self.freed = False
        self._lock = threading.RLock()
        self._users = 0
        self._free: Callable[[], None] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._free is not None:
                raise ClosedError
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            self._free_if_unused()

    def close(self, free: Callable[[], None]) -> None:
        with self._lock:
            self._free = free
            self._free_if_unused()

    def _free_if_unused(self) -> None:
        if self._free is not None and self._users == 0 and not self.freed:
            self.freed = True
            self._free()
