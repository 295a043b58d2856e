"""Keeping the disk tier's writer out of the way of a fork, as after preloading a server."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref

from llamaprefix.runtime.guard import Guard

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
_forking = threading.local()


def survive_forks(guard: Guard) -> None:
    """A child would inherit the writer's locks, but not the thread that lets them go."""
    _guards.add(guard)


def _before() -> None:
    _forking.locks = locks = contextlib.ExitStack()
    for guard in list(_guards):
        locks.enter_context(guard.lock)
        if guard.persister is not None:
            locks.enter_context(guard.persister.writing)


def _in_parent() -> None:
    _forking.locks.close()


def _in_child() -> None:
    for guard in _guards:
        if guard.persister is not None:
            guard.persister.after_fork()
    _forking.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
