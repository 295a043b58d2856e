"""Lending the engine to what is not a list of tokens: images, embeddings and loaded state.

The cache moves out, the guest has sequence 0 as stock code expects, and nothing is stored.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.context import Logits
from llamaprefix.errors import StateError
from llamaprefix.runtime import recovery
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guest
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.scheduler import Scheduler


@dataclass(frozen=True)
class _Reach:
    lowest: int
    length: int


class Lender:
    """Hold `guard.lock` from a call here for as long as the context is used directly."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._guard = scheduler.guard

    def isolate(self, cursor: Cursor, tokens: Tokens) -> None:
        """Make the engine look as stock's would after evaluating `tokens`."""
        if len(tokens):
            self._scheduler.with_branch(cursor, tokens, Executor.isolate)
        else:
            self._guard.run(self._move_out)

    def admit(self, cursor: Cursor, tokens: Tokens) -> Guest:
        """A new guest, which starts with the state of `tokens`."""
        guest = Guest()

        def hand_over(executor: Executor) -> None:
            branch: Branch | None = executor.held.branches.get(0)
            if branch is not None:
                executor.save(branch, 0)
            self._guard.guest = weakref.ref(guest)
            if branch is not None:
                executor.held.close(branch)

        with self._guard.lock:
            self.isolate(cursor, tokens)
            self._guard.run(hand_over)
        self._guard.finish(cursor)
        return guest

    def adopt(self, cursor: Cursor, evaluated: int, length: int) -> tuple[Guest, Logits | None]:
        """A new guest, for what other code has added to the cursor's tokens in sequence 0."""
        guest = Guest()

        def hand_over(executor: Executor) -> Logits | None:
            if executor.engine.end(0) != length or executor.held.table.length(0) == length:
                raise StateError(f"n_tokens is {length}, but fewer tokens have been evaluated")
            if evaluated and not ((branch := cursor.resident()) and branch.seq == 0):
                raise StateError(
                    "other code added to sequence 0, which held another request's tokens; "
                    "call prefix_cache.clear() before driving the context directly"
                )
            recovery.abandon_engine(executor, spare=0)
            self._guard.guest = weakref.ref(guest)
            return executor.engine.last_logits()

        return guest, self._guard.run(hand_over)

    def copy(self, guest: Guest) -> Guest:
        def save(executor: Executor) -> Guest:
            self._seat(executor, guest)
            return Guest(executor.engine.save_sequence(0))

        return self._guard.run(save, reclaim=False)

    def check_loaded(self, length: int) -> None:
        """Raise unless sequence 0 reaches as far as the state that was just loaded says."""
        end = self._guard.run(lambda executor: executor.engine.end(0), reclaim=False)
        if not length <= end <= self._scheduler.n_ctx:
            raise StateError(f"it has {length} tokens, but cells up to position {end}")

    def resume(self, guest: Guest) -> None:
        self._guard.run(lambda executor: self._seat(executor, guest), reclaim=False)

    def rewind(self, guest: Guest, length: int) -> bool:
        """Cut the guest back to `length`, if it can go on from there."""
        return self._guard.run(lambda ex: self._rewind(ex, guest, length), reclaim=False)

    def evaluate(self, guest: Guest, job: Job) -> None:
        def decode(executor: Executor) -> None:
            if not self._rewind(executor, guest, job.position):
                raise StateError(f"this model can't take its state back to token {job.position}")
            engine = executor.engine
            for start in range(job.position, len(job.tokens), engine.n_batch):
                tokens = job.tokens[start : start + engine.n_batch]
                logits = engine.decode(0, start, tokens, len(tokens) if job.on_rows else 1)
                if job.on_rows is not None:
                    job.on_rows(start, logits)
                job.logits = logits[-1].copy()

        job.check_cancelled()
        self._guard.run(decode, reclaim=False)

    def _rewind(self, executor: Executor, guest: Guest, length: int) -> bool:
        self._seat(executor, guest)
        engine = executor.engine
        reach = _Reach(engine.lowest(0), engine.end(0))
        if length >= reach.length:
            return True  # image positions may run ahead of the highest cell's
        return (length == 0 or executor.memory.resumes(reach, length)) and engine.rewind(0, length)

    def _seat(self, executor: Executor, guest: Guest) -> None:
        if self._guard.guest is None or self._guard.guest() is not guest:
            self._guard.reclaim()
            self._move_out(executor)
            self._guard.guest = weakref.ref(guest)
        if guest.waiting is not None:
            executor.engine.load_sequence(0, guest.waiting)
            guest.waiting = None

    def _move_out(self, executor: Executor) -> None:
        self._guard.notice_tampering()
        executor.isolate(None)
