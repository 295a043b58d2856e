"""The scheduler: which requests run in the next step, and which wait."""

from __future__ import annotations

import time
from enum import Enum, auto

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.branch import Handle
from llamaprefix.core.plan import Demand, Plan, Reservation
from llamaprefix.core.planner import LEAST_SHARED
from llamaprefix.core.stored import NOTHING_STORED
from llamaprefix.core.tokens import common_prefix
from llamaprefix.scheduler.advice import Advice, Limit
from llamaprefix.scheduler.request import NotWorthIt, Request, Status

TURN_SECONDS = 2.0  # how long a request runs before it is preempted for one that has waited as long
TOKENS_PER_SECOND = 256  # each so many uncached tokens put a request a second back in the queue
AWAY_SECONDS = 0.02  # a request that is paused for longer, and than a step, loses its place
LATE_SECONDS = 0.002  # a step waits this long, and an eighth of a step, for a paused caller
_HEADROOM = 16  # cells that a newcomer leaves to each running request


class _Placed(Enum):
    YES = auto()
    NO_ROOM = auto()
    AFTER_DISK = auto()


class Scheduler:
    """Continuous batching: at every step, decides which requests have their prefix in the engine.

    A request has `tokens`, of which `n_computed` are decoded, and a step lets the running ones
    catch up. That one idea covers a prefill, a cache hit, and generating, where it is one behind.

    It owns `waiting` and `running`. A newcomer is admitted if it fits beside all that run. When
    they outgrow the pool, the youngest is preempted: it is swapped to RAM, and waits again. One
    that is paused keeps its place for a moment, since its caller is usually about to come back.

    Only the engine loop calls it, inside an operation of the manager. It has no clock or threads.
    """

    def __init__(self, manager: KVCacheManager, parallel: int) -> None:
        self.waiting: list[Request] = []
        self.running: dict[Handle, Request] = {}  # the oldest first
        self.placing: Request | None = None  # an exception from `schedule` belongs to this one
        self.step_seconds = 0.0  # how long the last step took
        self.parallel = parallel
        self.advice = Advice({})
        self._manager = manager
        self._limit: Limit | None = None  # that the queue is waiting for
        self._last_return = 0.0  # when a caller last came straight back
        # What was found about those who wait holds until `running` changes.
        self._uncached: dict[Request, int] = {}
        self._refused: Request | None = None

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def requests(self) -> list[Request]:
        return [*self.running.values(), *self.waiting]

    def add(self, request: Request) -> None:
        """Take a request that is new or comes back. It inherits any place that its handle has."""
        for other in list(self.running.values()):
            is_stranded = other.status is Status.PAUSED and other.thread == request.thread
            if is_stranded and other.handle is not request.handle:  # its caller is here instead
                self.remove(other)
        if (previous := self.running.get(request.handle)) is not None:
            away = request.submitted - max(previous.since, self._last_return)
            request.returns_at_once = away <= self._lateness()
            if request.returns_at_once:
                self._last_return = request.submitted
            request.status, request.running_since = Status.RUNNING, previous.running_since
            self.running[request.handle] = request
            return
        request.status = Status.WAITING
        if request not in self.waiting:
            request.since = request.submitted
            self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if self.running.get(request.handle) is request:
            del self.running[request.handle]
        elif request in self.waiting:
            self.waiting.remove(request)
        self._uncached, self._refused = {}, None

    def delay(self, now: float) -> float:
        """How much longer the next step should wait for callers that sample for themselves."""
        paused = [
            request.since
            for request in self.running.values()
            if request.status is Status.PAUSED and request.returns_at_once
            if not request.handle.finished
        ]
        return max(self._last_return, *paused) + self._lateness() - now if paused else 0.0

    def schedule(self, now: float) -> list[Request]:
        """Admit and preempt. Returns the requests that can now decode side by side."""
        self.drop_absent(now)
        self._thin_out(now)
        scheduled = self._continue_running(now)
        if self.waiting:
            scheduled += self._admit_waiting(now)
        self.placing = None
        ready = [each for each in scheduled if each.status is Status.RUNNING]
        return [request for request in ready if request.handle.resident()]

    def schedule_alone(self, request: Request) -> list[Request]:
        """A step for a caller that runs the loop itself. Whoever is in the way is swapped out."""
        if (previous := self.running.get(request.handle)) is not None:
            self.remove(previous)
        elif self.waiting:
            self.remove(request)
        request.status = Status.RUNNING
        return [request] if self._place(request, [], 0) is _Placed.YES else []

    def _lateness(self) -> float:
        return LATE_SECONDS + self.step_seconds / 8

    def drop_absent(self, now: float) -> None:
        """Take its place from each request whose caller has stayed away."""
        longest_away = max(AWAY_SECONDS, self.step_seconds)
        for request in list(self.running.values()):
            is_gone = request.handle.finished or now - request.since > longest_away
            if request.status is Status.PAUSED and is_gone:
                self.remove(request)

    def _thin_out(self, now: float) -> None:
        """Requests that were short when they met may have grown until they slow each other."""
        if self._manager.state.pool.idle_cells_cost:
            present = [each for each in self.running.values() if each.status is Status.RUNNING]
            branches = [branch for each in present if (branch := each.handle.resident())]
            if self._manager.state.is_quicker_in_turn(branches) and self._fits_in_ram(present[-1]):
                self._preempt(present[-1], now)

    def _continue_running(self, now: float) -> list[Request]:
        """The oldest go first, and may push the younger out."""
        scheduled: list[Request] = []
        cells = 0
        for request in list(self.running.values()):
            if request.status is not Status.RUNNING:
                continue
            placed = self._place(request, scheduled, cells)
            if placed is _Placed.YES:
                scheduled.append(request)
                cells += request.remaining
            else:
                self._requeue(request, now)
        return scheduled

    def _admit_waiting(self, now: float) -> list[Request]:
        """The head of the queue holds back all who would need more room, so that none starves."""
        admitted: list[Request] = []
        is_blocked = False
        for request in sorted(self.waiting, key=self._place_in_queue):
            if request.status is Status.PREFETCHING or self._awaits_prefix(request):
                continue
            if is_blocked and request.handle.resident() is None:
                continue
            is_overdue = not is_blocked and now - request.since >= TURN_SECONDS
            while (placed := self._admit(request, now)) is _Placed.NO_ROOM and is_overdue:
                if not self._end_a_turn(now):
                    self._refused = request
                    return admitted
            if placed is _Placed.YES:
                admitted.append(request)
                if self._limit is not None:
                    self.advice.note(self._limit, now - request.since)
            elif placed is _Placed.NO_ROOM and not is_blocked:
                is_blocked, self._refused, self._limit = True, request, self._present_limit()
        if not self.waiting:
            self._limit = None
        return admitted

    def _present_limit(self) -> Limit:
        if len(self.running) >= self.parallel:
            return Limit.PARALLEL
        return Limit.ATTENTION if self._manager.state.pool.idle_cells_cost else Limit.POOL

    def _place_in_queue(self, request: Request) -> float:
        if request not in self._uncached:
            match, handle = self._manager.state.tree.match, request.handle
            held = request.n_computed
            held = held or match(handle.namespace, request.tokens, (), handle.graft or 0).length
            reusable = min(held, max(request.limit, request.n_computed))
            self._uncached[request] = len(request.tokens) - reusable
        return request.since + self._uncached[request] / TOKENS_PER_SECOND

    def _awaits_prefix(self, request: Request) -> bool:
        """Whether a running request is about to decode the start of this one's prompt."""
        if request.was_admitted or request.n_computed:
            return False
        for other in self.running.values():
            is_prefilling = other.params.prompt is not None and other.n_computed < other.n_prompt
            if is_prefilling and not other.moves and other.handle.serves(request.handle):
                shared = common_prefix(other.tokens, request.tokens[: request.limit])
                if shared > other.n_computed and shared >= LEAST_SHARED:
                    if other.handle.checkpoints:
                        other.handle.checkpoints[shared] = False
                    return True
        return False

    def _admit(self, request: Request, now: float) -> _Placed:
        if request is self._refused or len(self.running) >= self.parallel:
            return _Placed.NO_ROOM
        others = list(self.running.values())
        headroom = 0 if request.handle.resident() else _HEADROOM
        cells = sum(_needs(other) + headroom for other in others)
        placed = self._place(request, others, cells, headroom)
        if placed is _Placed.YES:
            self.waiting.remove(request)
            self.running[request.handle] = request
            request.status, request.running_since = Status.RUNNING, now
            request.returns_at_once = request.params.prompt is not None
            self._uncached = {}
        return placed

    def _place(
        self, request: Request, others: list[Request], cells: int, headroom: int = 0
    ) -> _Placed:
        """Put the request's prefix in the engine, unless one of `others` would have to make way.

        `cells` is what they will add, with `headroom` for each.
        """
        self.placing = request
        handle, manager = request.handle, self._manager
        if manager.can_continue(handle, request.n_computed, request.remaining + cells):
            tip = handle.tip
            could_reuse = not request.was_admitted and request.limit > request.n_computed
            if not (could_reuse and tip is not None and tip.children):
                return _Placed.YES

        started = time.perf_counter()
        reserved = Reservation({other.handle: _needs(other) + headroom for other in others})
        plan = self._plan(request, reserved)
        if plan.displaces(reserved):
            return _Placed.NO_ROOM
        if handle.is_lookahead and (_is_cached(plan) or not manager.is_harmless(handle, plan)):
            raise NotWorthIt
        if not (self._has_encoded(request, plan) and self._has_read(request, plan)):
            return _Placed.AFTER_DISK
        if not request.was_admitted:
            request.plan_seconds = time.perf_counter() - started
        self._acquire(request, plan)
        return _Placed.YES

    def _plan(self, request: Request, reserved: Reservation) -> Plan:
        limit = max(request.limit, min(request.n_computed, len(request.tokens) - 1))
        stored = request.stored if request.stored and limit else NOTHING_STORED
        demand = Demand(request.tokens, limit, request.handle.keys, stored, reserved)
        return self._manager.plan(request.handle, demand, may_shift=request.may_shift)

    def _has_encoded(self, request: Request, plan: Plan) -> bool:
        """Whether the images that `plan` doesn't reuse are encoded. If not, its caller must."""
        missed = (request.image_at(at) for at in request.image_ranges if at >= plan.reused)
        unencoded = [image for image in missed if image and image.embedding is None]
        if plan.lacks_lookup or not unencoded:
            return True
        request.unencoded = unencoded
        request.hand_back(Status.PREFETCHING)
        return False

    def _has_read(self, request: Request, plan: Plan) -> bool:
        """Whether the request has all that `plan` takes from disk. If not, its caller reads that.

        One request reads at a time, which bounds the memory that waits for admission.
        """
        if not plan.lacks_lookup and all(piece in request.blobs for piece in plan.pieces):
            return True
        others = (other for other in self.waiting if other is not request)
        if request.status is Status.RUNNING or not any(other.wanted for other in others):
            request.wanted = () if plan.lacks_lookup else plan.pieces
            request.hand_back(Status.PREFETCHING)
        return False

    def _acquire(self, request: Request, plan: Plan) -> None:
        handle, manager = request.handle, self._manager
        prompt = None if request.findings else request.params.prompt
        moves = manager.collect(plan.moves, request.blobs) if plan.moves else request.moves
        findings = manager.acquire(handle, plan, request.blobs, prompt, request.n_computed)
        request.moves = moves
        request.findings = request.findings or findings
        is_long = not request.was_admitted and request.remaining >= LEAST_SHARED
        if manager.memory.needs_checkpoints and (prompt or is_long or handle.is_lookahead):
            parting = findings.report.matched_tokens if findings else plan.match.length
            expected = (prompt.stable, *prompt.breakpoints) if prompt else ()
            manager.plan_checkpoints(handle, len(request.tokens), parting, expected)
        request.n_computed, request.was_admitted = plan.reused, True
        request.stored, request.wanted, request.blobs = None, (), {}

    def _end_a_turn(self, now: float) -> bool:
        for request in self.running.values():
            if now - request.running_since >= TURN_SECONDS and self._fits_in_ram(request):
                self._preempt(request, now)
                return True
        return False

    def _fits_in_ram(self, request: Request) -> bool:
        handle = request.handle
        length = branch.length if (branch := handle.resident()) else 0
        size = length * self._manager.state.token_bytes
        return not handle.lost_work and 2 * size < self._manager.ram.budget

    def _preempt(self, request: Request, now: float) -> None:
        self.placing = request
        self._manager.swap_out(request.handle)
        self._requeue(request, now)

    def _requeue(self, request: Request, now: float) -> None:
        self.remove(request)
        if request.status is Status.RUNNING:
            request.status, request.since = Status.PREEMPTED, now
        if request.status is not Status.PAUSED:
            self.waiting.append(request)


def _needs(request: Request) -> int:
    """The cells that a request will add next. One that is paused after an `eval` adds a token."""
    return max(1, request.remaining)


def _is_cached(plan: Plan) -> bool:
    """Whether a next turn could resume at the end of the tokens, or has already gone past it."""
    length, spans = len(plan.demand.tokens), plan.match.spans
    has_gone_on = plan.match.length == length and bool(spans[-1].end > length or spans[-1].children)
    return plan.reused == length or has_gone_on
