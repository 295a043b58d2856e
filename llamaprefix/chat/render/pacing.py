"""Bounding the work that turning chats into prompts takes, over all requests at once.

Some templates take quadratic time in the number of messages, and a small file can hold a huge
image. Such work is *heavy*: one request at a time does it, and stops once nobody waits for it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from llamaprefix import forking
from llamaprefix.errors import Cancelled, ContextOverflow

T = TypeVar("T")

LIGHT_SECONDS = 0.1  # of a thread's own time; a chat of hundreds of messages takes less
_POLL_SECONDS = 0.05
_NEVER_HUGE, _MOST_PER_TOKEN, _USUAL_PER_TOKEN = 2**18, 64, 4  # characters
_CHECK_EVERY = 64  # turns of a template's loops

cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)
may_be_heavy: ContextVar[bool] = ContextVar("may_be_heavy", default=True)
TEMPLATES = forking.fork_safe_lock(forking.Order.RENDER)
IMAGES = forking.fork_safe_lock(forking.Order.RENDER)


class TooSlow(BaseException):
    """Work that was taken for light is not. No template's handler catches a BaseException."""


class _Local(threading.local):
    deadline = math.inf  # in the thread's own time
    turns = 0


_local = _Local()


def check() -> None:
    """A template calls this in every turn of its loops."""
    _local.turns += 1
    if _local.turns % _CHECK_EVERY == 0:
        _check_cancel()
        if time.thread_time() > _local.deadline:
            raise TooSlow


def lightly(work: Callable[[], T]) -> T:
    """Do `work`, or raise `TooSlow`."""
    try:
        _local.deadline = time.thread_time() + LIGHT_SECONDS
        return work()
    finally:
        _local.deadline = math.inf


@contextlib.contextmanager
def heavy(kind: threading.RLock) -> Iterator[None]:
    """Wait for the turn at heavy work on `TEMPLATES`, or on `IMAGES`."""
    if not may_be_heavy.get():
        raise TooSlow
    while not kind.acquire(timeout=_POLL_SECONDS):
        _check_cancel()
    try:
        _check_cancel()
        yield
    finally:
        kind.release()


def _check_cancel() -> None:
    if (event := cancel.get()) is not None and event.is_set():
        raise Cancelled


def refuse_if_huge(text: str, n_ctx: int | None) -> None:
    """Tokenizing takes about a second for each megabyte, so what can't fit is only estimated."""
    if n_ctx is not None and len(text) > max(_NEVER_HUGE, _MOST_PER_TOKEN * n_ctx):
        raise ContextOverflow(len(text) // _USUAL_PER_TOKEN, n_ctx)
