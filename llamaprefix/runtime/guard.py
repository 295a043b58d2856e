"""The way in to the engine: one thread at a time, and only once the records are sound."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from llamaprefix.core.branch import Cursor
from llamaprefix.core.holdings import Pool
from llamaprefix.core.policy import Policy
from llamaprefix.core.shifting import RecentChats
from llamaprefix.core.span import Blob, Span
from llamaprefix.engine.context import Engine
from llamaprefix.engine.teams import disband
from llamaprefix.errors import ClosedError, ConsistencyError, EngineError
from llamaprefix.runtime import recovery
from llamaprefix.runtime.audit import audit_records
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.lobby import Lobby
from llamaprefix.runtime.persister import Persister
from llamaprefix.runtime.pins import Pins
from llamaprefix.store.disk import DiskTier
from llamaprefix.store.ram import RamTier

log = logging.getLogger("llamaprefix")
T = TypeVar("T")


@dataclass(eq=False)
class Guest:
    """State that is not a list of tokens. It has sequence 0, or waits here while others run."""

    waiting: Blob | None = None


class Guard:
    def __init__(
        self, engine: Engine, pool: Pool, ram_bytes: int, disk: DiskTier | None, *, shift: bool
    ) -> None:
        self.lock = threading.RLock()
        self.is_held: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.lobby = Lobby()
        self.closed = False
        self.forgettings = 0
        self.executor = Executor(engine, RamTier(pool, ram_bytes, Policy()), disk)
        self.persister = Persister(disk) if disk else None
        self.pins = Pins()
        self.chats = RecentChats() if shift else None
        self.guest: weakref.ref[Guest] | None = None  # set while the engine is lent
        self._finished: deque[Cursor] = deque()
        self._interrupted = False
        self._engine_failed = False

    def run(self, work: Callable[[Executor], T], *, reclaim: bool = True) -> T:
        """Do `work` under the lock. After any exception, the next call starts by recovering."""
        with self.lock:
            if self.closed:
                raise ClosedError
            was_interrupted, self._interrupted = self._interrupted, True
            if was_interrupted:
                self._recover()
            while self._finished:
                self._retire(self._finished.popleft())
            try:
                if reclaim:
                    self.reclaim()
                result = work(self.executor)
            except EngineError:
                self._engine_failed = True
                raise
            self.executor.ram.enforce_budget()
            self._interrupted = False
            return result

    def finish(self, cursor: Cursor) -> None:
        """A request has ended. This takes no lock, since the garbage collector may call it."""
        if not cursor.finished:
            cursor.finished = True
            if cursor.tip and (self.chats or self.persister or not cursor.store):
                self._finished.append(cursor)
            if self.persister is not None:
                self.persister.wake()
            self.lobby.ring()
        disband()

    def reclaim(self) -> None:
        """Take the engine back from a guest, if it is lent."""
        if self.guest is not None:
            engine = self.executor.engine
            if (guest := self.guest()) is not None and guest.waiting is None and engine.end(0):
                guest.waiting = engine.save_sequence(0)
            engine.clear()
            self.guest = None

    def notice_tampering(self) -> None:
        """Call it before trusting or cutting a branch, which could hide what other code did."""
        if self.guest is None and recovery.was_tampered_with(self.executor):
            log.warning("other code has used the context; what the engine held is dropped")
            recovery.abandon_engine(self.executor)

    def start_writer(self) -> None:
        if (persister := self.persister) is not None:
            persister.start(self.lock, lambda: self.run(lambda _: self.collect(), reclaim=False))

    def persist(self, cursor: Cursor) -> None:
        """Send what the cursor has decoded on its way to the disk, if there is one."""
        if self.persister is not None and cursor.store and cursor.tip is not None:
            self.persister.waiting.append(cursor.tip)
            self.collect()

    def collect(self) -> None:
        if self.persister is not None and self.persister.waiting:
            self.notice_tampering()
            self.persister.collect(self.executor)

    def discard_private(self, cursor: Cursor) -> None:
        """Remove what a request with `store=False` has decoded."""
        path = cursor.tip.path() if cursor.tip else []
        top = next((span for span in path if span.private and not span.removed), None)
        if top is not None and self.is_current(top):
            self.executor.discard(top)
            self.executor.ram.enforce_budget()

    def start_afresh(self) -> None:
        """Forget all that every tier holds."""
        old = self.executor
        for branch in old.held.branches.values():
            branch.owner = None
        if self.guest is None:
            old.engine.clear()
        ram = RamTier(old.held.pool, old.ram.budget, old.ram.policy)
        ram.evictions = old.ram.evictions
        self.pins.lapse()
        if self.persister is not None:
            self.persister.waiting.clear()
        self.chats = self.chats and RecentChats()
        self.executor = Executor(old.engine, ram, old.disk)
        old.tree.free()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.executor.engine.team.dismiss()
            self.executor.tree.free()

    def _retire(self, cursor: Cursor) -> None:
        if not cursor.finished:
            return
        if not cursor.store:
            self.notice_tampering()
            self.discard_private(cursor)
        elif self.is_current(cursor.tip):
            if self.chats is not None:
                self.chats.remember(cursor)
            self.persist(cursor)

    def is_current(self, span: Span | None) -> bool:
        """Whether `span` is of this tree, and not of one from before `start_afresh`."""
        path = span.path() if span else []
        return bool(path) and path[0].parent is self.executor.tree.roots.get(path[0].namespace)

    def _recover(self) -> None:
        self.executor.unlock()
        try:
            audit_records(self.executor.held, self.pins.tips())
        except ConsistencyError as error:  # an interrupt arrived in the middle of bookkeeping
            log.warning("emptying the cache: %s", error)
            self.start_afresh()
        recovery.repair(self.executor, engine_failed=self._engine_failed)
        self._engine_failed = False
        self.executor.ram.enforce_budget()
