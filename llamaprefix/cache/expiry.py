"""Deleting state that has not been used for `ttl` seconds."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from llamaprefix import forking
from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.errors import ClosedError, LlamaPrefixError, StoreError
from llamaprefix.store import deletion

log = logging.getLogger("llamaprefix")

_SWEEPS, _LEAST_PAUSE, _MOST_PAUSE = 32, 0.02, 60.0  # in one ttl; seconds
_LEAST_JUMP = 1.0  # seconds; less may be the time between reading the two clocks
_PATIENCE = 3.0  # for another process's lock; the next sweep tries again


class Expiry:
    """Owns a thread that sweeps every tier, whether or not requests come.

    Requests pay nothing for it: each sweep dates the spans that were used since the last. Text
    that is kept outside the tree has no dates, so all of it goes once in every `ttl`, by
    `forget_text` and from the text to draft from. Pins don't expire.
    """

    def __init__(
        self, manager: KVCacheManager, ttl: float, forget_text: Callable[[], None]
    ) -> None:
        self._manager = manager
        self._ttl = ttl
        self._forget_text = forget_text
        self._request = self._step = 0  # the latest, as of the last sweep
        self._text_since = time.monotonic()
        self._clock_offset = deletion.clock_offset()
        self._sweep_disk()
        self.after_fork()
        forking.reset_after_fork(self)

    def after_fork(self) -> None:
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._work, name="llamaprefix-ttl", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Left to the interpreter, the thread could freeze holding a lock."""
        self._stopped.set()
        self.thread.join()

    def _work(self) -> None:
        pause = min(max(self._ttl / _SWEEPS, _LEAST_PAUSE), _MOST_PAUSE)
        while not self._stopped.wait(pause):
            try:
                self._manager.change(self._sweep_memory, in_background=True)
            except ClosedError:
                return
            except LlamaPrefixError as error:
                log.warning("expired state was not deleted yet: %s", error)
            self._sweep_disk()

    def _sweep_memory(self, executor: Executor) -> None:
        manager, state, now = self._manager, executor.state, time.monotonic()
        running = {seq for seq, branch in state.branches.items() if branch.stepped > self._step}
        expired = []
        for span in state.tree.spans():
            if span.dated is None or span.used > self._request or span.refs or span.seqs & running:
                span.dated = now
            elif now - span.dated >= self._ttl:
                expired.append(span)
        self._request, self._step = executor.ram.policy.now, state.steps
        if manager.guard is not None and any(span.seqs for span in expired):
            manager.disown_engine()  # other code may be using it at this moment
        for span in expired:  # parents first
            if not span.removed:
                manager.reporter.note_forgetting(span.namespace)
                executor.discard(span)
        if expired:
            executor.trim_blocks(list(state.tree.spans()))
        if now - self._text_since >= self._ttl:
            self._text_since = now
            self._forget_text()
            if manager.history is not None:
                manager.history.clear()

    def _sweep_disk(self) -> None:
        if (writer := self._manager.writer) is not None:
            with contextlib.suppress(StoreError), writer.alone() as disk:
                offset = deletion.clock_offset()
                fall = self._clock_offset - offset
                deletion.expire(disk.directory, self._ttl, _PATIENCE, fall * (fall > _LEAST_JUMP))
                self._clock_offset = offset
