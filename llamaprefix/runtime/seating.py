"""Which requests run together, and which wait.

A *seat* is a place among the running requests. It lasts while its request keeps coming back for
the next step, and no later request may push it out of the engine. It is only a promise between
requests: whatever takes the engine for itself simply unseats them.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from llamaprefix.core.branch import Cursor
from llamaprefix.core.plan import Company
from llamaprefix.core.tokens import common_prefix
from llamaprefix.runtime.admission import LEAST_SHARED, Admitter
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.lobby import Call

TURN_SECONDS = 2.0  # how long a request keeps its seat from one that has waited as long
TOKENS_PER_SECOND = 256  # each so many uncached tokens put a request a second back in the line
_AWAY_SECONDS = 0.02  # a request that stays away longer, and longer than a step, loses its seat
_LATE_SECONDS = 0.002  # a step waits this long, and an eighth of a step, for a punctual request
_HEADROOM = 16  # cells that a newcomer leaves to each running request


@dataclass(eq=False)
class Seat:
    since: float
    job: Job | None = None  # while it is unfinished
    thread: int = 0
    served: float = 0.0
    punctual: bool = True

    @property
    def needs(self) -> int:
        return self.job.remaining if self.job else 1


class Seating:
    """Only `has_floor`, `is_alone` and `delay` may be called without the lock."""

    def __init__(self, admitter: Admitter, parallel: int) -> None:
        self.suspects: list[Call] = []  # those to whom an exception from this step belongs
        self._admitter = admitter
        self._parallel = parallel
        self._seats: dict[Cursor, Seat] = {}  # the oldest first
        self._step_seconds = 0.0
        # What was found about those who wait holds until a seat changes hands.
        self._missing: dict[Call, int] = {}
        self._refused: Call | None = None

    def has_floor(self, cursor: Cursor, waiting: list[Call]) -> bool:
        """Whether it has the only seat, and all who wait have been found not to fit beside it."""
        is_settled = not waiting or (self._refused and all(c in self._missing for c in waiting))
        return bool(is_settled) and len(self._seats) == 1 and cursor in self._seats

    def stepped(self, cursor: Cursor, started: float) -> None:
        if (seat := self._seats.get(cursor)) is not None:
            seat.served, seat.thread, seat.job = time.monotonic(), threading.get_ident(), None
            self._step_seconds = seat.served - started

    def is_alone(self, call: Call) -> bool:
        """Whether no other thread is about to come back for a step."""
        return all(
            cursor.finished or seat.thread == call.thread
            for cursor, seat in self._seats.copy().items()
        )

    def delay(self, calls: list[Call]) -> float:
        """How much longer the next step should wait for requests that are sampling."""
        here = {call.cursor for call in calls}
        due = (
            seat.served + self._lateness()
            for cursor, seat in self._seats.copy().items()
            if seat.punctual and cursor not in here and not cursor.finished
        )
        return max(due, default=0.0) - time.monotonic()

    def seat_alone(self, executor: Executor, call: Call) -> list[Call]:
        self.suspects = [call]
        self._admitter.place(executor, call.cursor, call.job)
        if len(self._seats) != 1 or call.cursor not in self._seats:
            self._seats, self._missing, self._refused = {call.cursor: Seat(call.since)}, {}, None
        return [call]

    def choose(self, executor: Executor, calls: list[Call]) -> list[Call]:
        """The calls that can now decode side by side."""
        here = {call.cursor: call for call in reversed(calls)}
        self._take_attendance(here)
        self._thin_out(executor, here)
        chosen: list[Call] = []
        for cursor in list(self._seats):
            if (call := here.get(cursor)) is None or executor.held.table.shift_pending:
                continue
            elders: dict[Cursor | None, int] = {
                other.cursor: other.job.remaining for other in chosen
            }
            if self._fit(executor, call, Company(elders)):
                chosen.append(call)
            else:
                self._unseat(cursor, here)
        if line := [call for cursor, call in here.items() if cursor not in self._seats]:
            chosen += self._seat_newcomers(executor, line, here)
        return [call for call in chosen if call.cursor in self._seats and call.cursor.resident()]

    def served(self, calls: list[Call], seconds: float) -> None:
        now, self._step_seconds, self.suspects = time.monotonic(), seconds, []
        for call in calls:
            seat = self._seats[call.cursor]
            seat.thread, seat.served = call.thread, now
            seat.job = call.job if call.job.remaining else None

    def vacate(self, cursor: Cursor) -> None:
        self._seats.pop(cursor, None)
        self._missing, self._refused = {}, None

    def _lateness(self) -> float:
        return _LATE_SECONDS + self._step_seconds / 8

    def _take_attendance(self, here: dict[Cursor, Call]) -> None:
        longest_away = time.monotonic() - max(_AWAY_SECONDS, self._step_seconds)
        for cursor, seat in list(self._seats.items()):
            if (call := here.get(cursor)) is not None:
                seat.job, seat.punctual = call.job, call.since - seat.served <= self._lateness()
            elif cursor.finished or seat.served < longest_away:
                self.vacate(cursor)

    def _thin_out(self, executor: Executor, here: dict[Cursor, Call]) -> None:
        """Requests that were short when they met may have grown until they slow each other."""
        present = [cursor for cursor in self._seats if cursor in here]
        branches = [branch for cursor in present if (branch := cursor.resident())]
        if executor.held.is_overcrowded(branches) and _can_wait_in_ram(executor, present[-1]):
            self._bench(executor, present[-1], here)

    def _seat_newcomers(
        self, executor: Executor, line: list[Call], here: dict[Cursor, Call]
    ) -> list[Call]:
        """The head of the line holds back all who would need more room, so that none starves."""
        seated: list[Call] = []
        blocked, now = False, time.monotonic()
        for call in sorted(line, key=lambda call: self._place_in_line(executor, call)):
            if executor.held.table.shift_pending:  # no state may be copied until the next decode
                break
            if (blocked and call.cursor.resident() is None) or self._awaits_prefix(call):
                continue
            is_overdue = not blocked and now - call.since >= TURN_SECONDS
            while not (fits := self._seat(executor, call)) and is_overdue:
                if not self._end_a_turn(executor, here, now):
                    self._refused = call
                    return seated
            if fits:
                seated.append(call)
            elif not blocked:
                blocked, self._refused = True, call
        return seated

    def _place_in_line(self, executor: Executor, call: Call) -> float:
        if call not in self._missing:
            job = call.job
            held = job.position or executor.tree.match(call.cursor.namespace, job.tokens).length
            self._missing[call] = len(job.tokens) - min(held, job.limit)
        return call.since + self._missing[call] / TOKENS_PER_SECOND

    def _awaits_prefix(self, call: Call) -> bool:
        """Whether a running request is about to decode the start of this one's prompt."""
        job = call.job
        if job.admissions or job.position:
            return False
        for cursor, seat in self._seats.items():
            other = seat.job
            if other and other.is_prompt and cursor.serves(call.cursor):
                shared = common_prefix(other.tokens, job.tokens[: job.limit])
                if shared > other.position and shared >= LEAST_SHARED:
                    if other.stops:
                        other.stops[shared] = False
                    return True
        return False

    def _seat(self, executor: Executor, call: Call) -> bool:
        if call is self._refused or len(self._seats) >= self._parallel:
            return False
        headroom = 0 if call.cursor.resident() else _HEADROOM
        company = Company({cursor: seat.needs + headroom for cursor, seat in self._seats.items()})
        if not self._fit(executor, call, company):
            return False
        now = time.monotonic()
        self._seats[call.cursor] = Seat(now, call.job, call.thread, now, call.job.is_prompt)
        self._missing = {}
        return True

    def _fit(self, executor: Executor, call: Call, company: Company) -> bool:
        self.suspects = [call]
        return self._admitter.place(executor, call.cursor, call.job, company)

    def _end_a_turn(self, executor: Executor, here: dict[Cursor, Call], now: float) -> bool:
        for cursor, seat in self._seats.items():
            if now - seat.since >= TURN_SECONDS and _can_wait_in_ram(executor, cursor):
                self._bench(executor, cursor, here)
                return True
        return False

    def _bench(self, executor: Executor, cursor: Cursor, here: dict[Cursor, Call]) -> None:
        self.suspects = []
        self._admitter.park(executor, cursor)
        self._unseat(cursor, here)

    def _unseat(self, cursor: Cursor, here: dict[Cursor, Call]) -> None:
        self.vacate(cursor)
        if cursor in here:
            here[cursor].since = time.monotonic()


def _can_wait_in_ram(executor: Executor, cursor: Cursor) -> bool:
    length = branch.length if (branch := cursor.resident()) else 0
    return not cursor.lost_work and 2 * length * executor.held.token_bytes < executor.ram.budget
