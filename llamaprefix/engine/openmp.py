"""Keeping to one OpenMP thread pool, whichever threads the callers use.

GNU OpenMP keeps a pool for every living thread that has decoded. Once the pools have more threads
than there are cores it stops spinning at barriers, and every decode takes half as long again. A
pool doesn't survive a fork either.
"""

from __future__ import annotations

import os

from llamaprefix.engine.upstream import library

_pause = getattr(library, "omp_pause_resource_all", None)  # None in a build without OpenMP
_SOFT = 1


def release_pool() -> None:
    """Let the calling thread's pool go, if it has one. Its next decode makes another."""
    if _pause is not None:
        _pause(_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=release_pool)
