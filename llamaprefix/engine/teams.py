"""Keeping to one team of OpenMP threads, whichever threads the callers use.

GNU OpenMP keeps a team for every thread that has ever decoded. Once the teams have more threads
than there are cores it stops spinning at barriers, and every decode takes half as long again. So
a thread lets its team go when its request ends or waits, and while threads take turns at the
engine they all decode through one helper.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from llama_cpp import llama_cpp as api

_pause = getattr(api._lib, "omp_pause_resource_all", None)  # None in a build without OpenMP
_SOFT = 1
_IDLE_SECONDS = 0.1
_STREAK = 4  # a thread that makes so many decodes in a row is likely to stay


def disband() -> None:
    """Let the calling thread's team go, if it has one. The next decode makes another."""
    if _pause is not None:
        _pause(_SOFT)


class _Task:
    def __init__(self, work: Callable[[], int]) -> None:
        self.work = work
        self.outcome: int | BaseException | None = None
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()


_REST = _Task(int)


class Team:
    def __init__(self, n_threads: int) -> None:
        self._is_needed = _pause is not None and n_threads != 1
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._assembled = threading.Event()  # the helper has a team at this moment
        self._helper: threading.Thread | None = None
        self._caller: threading.Thread | None = None
        self._streak = 0

    def dismiss(self) -> None:
        self._tasks.put(None)

    def run(self, work: Callable[[], int]) -> int:
        """Not thread-safe. As in a direct call, an interrupt arrives after `work` has ended."""
        if not self._is_needed:
            return work()
        caller = threading.current_thread()
        self._streak = self._streak + 1 if caller is self._caller else 1
        self._caller = caller
        is_assembled = self._assembled.is_set()
        if self._streak >= _STREAK or (caller is threading.main_thread() and not is_assembled):
            if is_assembled:
                self._tasks.put(_REST)
            return work()
        disband()
        if self._helper is None or not self._helper.is_alive():  # as after a fork
            arguments = self._tasks, self._assembled
            self._helper = threading.Thread(None, _help, "llamaprefix-team", arguments, daemon=True)
            self._helper.start()
        task, interrupt = _Task(work), None
        while task.outcome is None:
            try:
                self._tasks.put(task)  # again after an interrupt, which may have come before it
                task.bell.get()
            except BaseException as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt
        if isinstance(task.outcome, BaseException):
            raise task.outcome
        return task.outcome


def _help(tasks: queue.SimpleQueue[_Task | None], assembled: threading.Event) -> None:
    while True:
        try:
            task = tasks.get(timeout=_IDLE_SECONDS if assembled.is_set() else None)
        except queue.Empty:
            task = _REST
        if task is None:
            return
        if task is _REST:
            disband()
            assembled.clear()
            continue
        if task.outcome is None:
            assembled.set()
            try:
                task.outcome = task.work()
            except BaseException as error:
                task.outcome = error
        task.bell.put(None)
