"""Locks that `os.fork` waits for, so that a child never inherits one from a vanished thread."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from enum import IntEnum
from typing import Protocol


class Order(IntEnum):
    """A thread that holds several locks takes them in this order, and so does a fork."""

    DISK_WRITE = 0
    CACHE = 1
    RENDER = 2
    LEAF = 3


class Resettable(Protocol):
    def after_fork(self) -> None:
        """Forget the parent's other threads. Called in the child, with every lock held."""


_locks: dict[Order, weakref.WeakSet[threading.RLock]] = {each: weakref.WeakSet() for each in Order}
_resettables: weakref.WeakSet[Resettable] = weakref.WeakSet()
_registry = threading.RLock()
_forking = threading.local()
forks_waiting: set[int] = set()  # the threads that are collecting the locks at this moment


def fork_safe_lock(order: Order = Order.LEAF) -> threading.RLock:
    lock = threading.RLock()
    with _registry:
        _locks[order].add(lock)
    return lock


def reset_after_fork(owner: Resettable) -> None:
    _resettables.add(owner)


def _before() -> None:
    _forking.held = held = contextlib.ExitStack()
    forks_waiting.add(threading.get_ident())
    held.callback(forks_waiting.clear)
    for order in Order:
        with _registry:
            locks = list(_locks[order])
        for lock in locks:
            held.enter_context(lock)
    held.enter_context(_registry)


def _in_parent() -> None:
    _forking.held.close()


def _in_child() -> None:
    with _forking.held:
        for owner in list(_resettables):
            owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
