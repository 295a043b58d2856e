"""Continuous batching under a blocking call: one of the waiting threads steps for them all."""

from __future__ import annotations

import time

from llamaprefix.core.branch import Cursor
from llamaprefix.engine.teams import disband
from llamaprefix.runtime.admission import Admitter
from llamaprefix.runtime.decoding import Decoder, next_token
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.lobby import Call
from llamaprefix.runtime.seating import TOKENS_PER_SECOND, Seating

_FOLLOW_SECONDS = 0.25  # a thread that waits looks this often for a cancellation or a lost leader
_STALL_SECONDS = 0.005
_LONG_STEP_SECONDS = 0.02


class Batcher:
    def __init__(self, guard: Guard, admitter: Admitter, parallel: int) -> None:
        self._guard = guard
        self._lobby = guard.lobby
        self._admitter = admitter
        self._seating = Seating(admitter, parallel)
        self._decoder = Decoder(guard)

    def step(self, cursor: Cursor, job: Job) -> None:
        """Returns once some more of `job` has been decoded, by this thread or another."""
        job.check_cancelled()
        if self._seating.has_floor(cursor, self._lobby.waiting()) and self._guard.run(
            lambda executor: self._step_short(executor, cursor, job)
        ):
            return
        call = Call(cursor, job)
        if self._guard.is_held():  # no other thread could step, and this one wants no company
            self._guard.run(lambda executor: self._step_apart(executor, call))
            return
        try:
            self._lobby.enter(call)
            while not call.done:
                waiting = self._lobby.waiting()
                if waiting and waiting[0].thread == call.thread:
                    self._lead(call, waiting)
                else:
                    disband()
                    call.wait(_FOLLOW_SECONDS)
                if not call.done:
                    job.check_cancelled()
            if call.error is not None:
                raise call.error
        except BaseException:
            self._lobby.leave(call)
            with self._guard.lock:  # a step that has begun may still be writing to the job
                self._seating.vacate(cursor)
            raise
        finally:
            self._lobby.leave(call)
            call.error = None

    def _lead(self, call: Call, waiting: list[Call]) -> None:
        alone = len(waiting) == 1 and self._seating.is_alone(call)
        if not alone and (delay := self._seating.delay(waiting)) > 0:
            call.wait(delay)
            return
        started = time.perf_counter()
        with self._guard.lock:
            self._seating.suspects = []
            try:
                served = self._guard.run(lambda executor: self._step(executor, call, alone))
            except Exception as error:
                for suspect in self._seating.suspects or [call]:
                    suspect.answer(error)
                self._seating.suspects = []
                return
        if not served:
            disband()
            call.wait(min(_STALL_SECONDS + (time.monotonic() - call.since) / 4, _FOLLOW_SECONDS))
        elif call.job.remaining and time.perf_counter() - started > _LONG_STEP_SECONDS:
            time.sleep(1e-4)  # locks aren't fair, so let in whoever wants this one between chunks

    def _step(self, executor: Executor, leader: Call, alone: bool) -> bool:
        waiting = self._lobby.waiting()  # more may have come while the lock was another's
        if alone and waiting == [leader]:
            calls = self._seating.seat_alone(executor, leader)
        else:
            calls = self._seating.choose(executor, waiting)
            calls.sort(key=lambda call: call.job.began + call.job.remaining / TOKENS_PER_SECOND)
        if not calls:
            return False
        self._seating.suspects, started = calls, time.perf_counter()
        served = self._decoder.step(executor, calls)
        self._seating.served(served, time.perf_counter() - started)
        for call in served:
            # One that has lost work stays to its end, or two could undo each other forever.
            if not (call.cursor.lost_work and call.job.remaining):
                call.answer()
        return True

    def _step_short(self, executor: Executor, cursor: Cursor, job: Job) -> bool:
        started = time.monotonic()
        if decoded := next_token(executor, cursor, job):
            self._seating.stepped(cursor, started)
        return decoded

    def _step_apart(self, executor: Executor, call: Call) -> None:
        self._admitter.place(executor, call.cursor, call.job)
        self._decoder.step(executor, [call])
