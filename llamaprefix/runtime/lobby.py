"""Where threads meet. The one that has waited longest runs the next step for them all."""

from __future__ import annotations

import contextlib
import queue
import threading
import time

from llamaprefix.core.branch import Cursor
from llamaprefix.runtime.job import Job


class Call:
    """One thread's wish for the next step of its job."""

    __slots__ = ("_bell", "cursor", "done", "error", "job", "since", "thread")

    def __init__(self, cursor: Cursor, job: Job) -> None:
        self.cursor = cursor
        self.job = job
        self.thread = threading.get_ident()
        self.since = time.monotonic()
        self.done = False
        self.error: Exception | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def answer(self, error: Exception | None = None) -> None:
        self.error, self.done = error, True
        self.ring()

    def ring(self) -> None:
        self._bell.put(None)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=seconds)


class Lobby:
    """Takes no lock. Each thread adds and removes only its own call, so none is ever lost."""

    def __init__(self) -> None:
        self._calls: list[Call] = []

    def enter(self, call: Call) -> None:
        self._calls.append(call)
        if len(self._calls) > 1:
            self.ring()

    def leave(self, call: Call) -> None:
        call.done = True
        if call in self._calls:
            self._calls.remove(call)
        self.ring()

    def waiting(self) -> list[Call]:
        return [call for call in self._calls.copy() if not call.done] if self._calls else []

    def ring(self) -> None:
        """Have the leader look again at who is here."""
        if waiting := self.waiting():
            waiting[0].ring()
