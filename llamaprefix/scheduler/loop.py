"""The engine loop: it takes requests from any thread, and steps them all together."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from functools import partial

from llamaprefix import forking
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cache.verification import verify_adapters
from llamaprefix.core.branch import Handle
from llamaprefix.engine import openmp
from llamaprefix.errors import Cancelled, ClosedError, StateError
from llamaprefix.scheduler import prefetch
from llamaprefix.scheduler.request import Output, Request, Status
from llamaprefix.scheduler.runner import Runner
from llamaprefix.scheduler.scheduler import Scheduler

log = logging.getLogger("llamaprefix")

THREAD_NAME = "llamaprefix-loop"
QUIET_SECONDS = 0.02  # after so long without a request's step, lookahead may have the engine
_POLL_SECONDS = 0.005  # while there are requests, but none can run
_YIELD_SECONDS = 1e-4  # locks aren't fair, so the loop pauses for a thread that wants its lock
_RESTORE_TRIES = 3
_TICK_SECONDS = 0.016 if sys.platform == "win32" else 0  # a lock's timeout ends only on a tick


class EngineLoop:
    """Runs the scheduler, one step at a time, for all the requests on one model.

    It owns the scheduler and one thread, which keeps no `Llama` alive. Any thread may call `run`
    and `evaluate`, which block, or `submit`, which doesn't. The thread starts when a request comes
    and ends when none is left, unless `stays` is set.

    Two callers step their own request and no other, without that thread. One is the main thread
    while it is alone, which is then spared a hand-over for each token. The other is a thread that
    already holds the manager's lock. So Ctrl-C never lands in a step that others share.
    """

    def __init__(
        self, manager: KVCacheManager, parallel: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.manager = manager
        self.scheduler = Scheduler(manager, parallel)
        self.inbox: deque[Request] = deque()
        self.stays = False  # the thread and its OpenMP pool wait for the next request
        self._runner = Runner(manager, self.scheduler, clock)
        self._clock = clock
        self._last_step = -math.inf  # when one last ended that was not for lookahead
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._serving = threading.Lock()  # held by the loop's thread
        self._thread: threading.Thread | None = None
        self._is_retired = False  # the interpreter is exiting, so callers step for themselves
        forking.reset_after_fork(self)

    def run(self, request: Request) -> Generator[Output, None, None]:
        """Yield the request's outputs, up to its last. Leaving early aborts it.

        The disk is read here, in the caller's thread, so that no step waits for it.
        """
        request.arrival = self._clock()
        is_submitted, failures = False, 0
        try:
            prefetch.look_up(self.manager, request)
            while True:
                try:
                    is_submitted = is_submitted or self._step_or_submit(request)
                    output = request.outputs.get()
                    is_submitted &= output.status is Status.RUNNING
                    if output.error is not None:
                        raise output.error
                    if output.status is Status.PREFETCHING:
                        prefetch.read(self.manager, request)
                        continue
                except StateError as error:
                    failures += 1
                    self.prepare_retry(request, error, failures)
                    continue
                yield output
                if output.status is Status.FINISHED:
                    return
        except BaseException:
            request.abort()
            raise

    def evaluate(self, request: Request) -> None:
        """Run a request that generates nothing to its end."""
        on_progress = request.params.on_progress
        try:
            with contextlib.closing(self.run(request)) as outputs:
                for output in outputs:
                    if on_progress is not None:
                        on_progress(output.n_computed, request.n_prompt)
        except KeyboardInterrupt:
            if request.params.on_rows is not None:
                with self.manager.lock.mutex:  # a step that has begun may still be writing rows
                    pass
            raise

    def submit(self, request: Request) -> None:
        """Hand a request to the loop's thread, or back to it after a pause or a prefetch."""
        openmp.release_pool()
        request.thread, request.submitted = threading.get_ident(), self._clock()
        try:
            self.inbox.append(request)
        finally:  # even after Ctrl-C, or the inbox would keep the main thread from stepping
            self._wakeups.put(None)
            if not self._serving.locked():
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()

    def prepare_retry(self, request: Request, error: StateError, failures: int) -> None:
        """Saved state that can't be restored is a miss. After a few, nothing is reused."""
        if failures > _RESTORE_TRIES:
            raise error
        prefetch.discard_damaged(self.manager, request, error)
        if failures == _RESTORE_TRIES:
            request.limit = request.n_computed = 0
            request.stays_in_pool = True

    def release(self, handle: Handle) -> None:
        """End the handle's request. It takes no lock, so a finalizer may call it."""
        self.manager.release(handle)
        if self._serving.locked():
            self._wakeups.put(None)
        if not self.is_own_thread():
            openmp.release_pool()

    def step(self, *, may_repeat: bool = False) -> float | None:
        """One step for all. Returns how long to wait before the next, or None if none is due."""
        try:
            if self.manager.guard is not None and not self._has_work():
                return self.manager.call(self._idle_step, in_background=True)
            return self.manager.call(partial(self._step, may_repeat))
        except BaseException as error:
            with self.manager.lock.mutex:
                self._fail_those_hit_by(error)
            return 0.0 if self.scheduler else None

    def is_idle(self) -> bool:
        """It takes no lock, so the answer is only a hint."""
        is_quiet = self._clock() - self._last_step >= QUIET_SECONDS
        return is_quiet and not (self.scheduler or self.inbox or self.manager.lock.is_busy)

    def close(self) -> None:
        """Fail every request, now and from now on. It waits for the running step."""
        self.manager.close()
        self._wakeups.put(None)

    def abandon(self, error: Exception) -> None:
        """Fail every request without the lock, for when the running step will never end."""
        for request in (*self.scheduler.requests(), *self.inbox.copy()):
            request.send(Output(Status.FINISHED, request.n_computed, request.tokens, error=error))

    def has_others(self, handle: Handle) -> bool:
        """Whether any request but the handle's own is running or waiting."""
        return bool(self.inbox) or any(r.handle is not handle for r in self.scheduler.requests())

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def retire_thread(self) -> None:
        """At exit: the interpreter would freeze the thread, perhaps inside llama.cpp."""
        self._is_retired = True
        self._wakeups.put(None)
        with self._serving:
            pass

    def after_fork(self) -> None:
        self._wakeups, self._serving, self._thread = queue.SimpleQueue(), threading.Lock(), None
        _pause(requests := self._take_all())
        for request in requests:
            if request.thread != threading.get_ident():
                self.manager.release(request.handle)

    def _step_or_submit(self, request: Request) -> bool:
        """Get the request its next output. Returns True if that is left to the loop's thread."""
        while request.outputs.empty():
            if request.is_cancelled:
                raise Cancelled
            request.handle.finished = False
            if not self._caller_may_step():
                self.submit(request)
                return True
            self.manager.call(partial(self._step_alone, request))
        return False

    def _step_alone(self, request: Request) -> None:
        try:
            verify_adapters(self.manager)
            self._runner.run(self.scheduler.schedule_alone(request))
        finally:  # an exception here reaches its caller directly
            self.scheduler.placing, self._runner.decoding = None, []
        self._runner.deliver()
        self._last_step = self._clock()

    def _caller_may_step(self) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not (self._serving.locked() or self.inbox):
            return True
        return self._is_retired or self.is_own_thread() or self.manager.lock.is_held_here()

    def _serve(self) -> None:
        """Of the threads that start at one moment, one serves and the others end."""
        while self.inbox and self._serving.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                while (delay := self.step(may_repeat=True)) is not None or self._may_stay():
                    if self.manager.lock.is_wanted():
                        time.sleep(_YIELD_SECONDS)
                    self._wait(delay)
            finally:
                self._thread = None
                self._serving.release()

    def _may_stay(self) -> bool:
        return self.stays and not (self._is_retired or self.manager.is_closed)

    def _wait(self, seconds: float | None) -> None:
        if seconds and seconds < _TICK_SECONDS:  # `sleep` has a finer timer
            deadline = time.perf_counter() + seconds
            while self._wakeups.empty() and time.perf_counter() < deadline:
                time.sleep(_YIELD_SECONDS)
        elif seconds != 0:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=seconds)
        while not self._wakeups.empty():
            self._wakeups.get()

    def _step(self, may_repeat: bool) -> float | None:
        if self._is_retired:
            _pause(self._take_all())
        now = self._clock()
        self._take_commands()
        delay = self.scheduler.delay(now)
        if delay > 0 or self.scheduler.waiting:
            self._runner.deliver()
        if delay > 0:
            return delay
        verify_adapters(self.manager)
        if not (scheduled := self.scheduler.schedule(now)):
            self._runner.deliver()
            return _POLL_SECONDS if self.scheduler else None
        may_repeat &= len(scheduled) == len(self.scheduler)
        self._runner.run(scheduled, self._is_quiet if may_repeat else None)
        self.scheduler.step_seconds = (self._clock() - now) / self._runner.steps
        if not scheduled[0].handle.is_lookahead:
            self._last_step = self._clock()
        if self.manager.lock.is_wanted():
            self._runner.deliver()
        return 0.0 if self.scheduler else None

    def _is_quiet(self) -> bool:
        return not (self.inbox or self._is_retired or self.manager.lock.is_wanted())

    def _has_work(self) -> bool:
        is_away = (Status.PAUSED, Status.PREFETCHING)
        return bool(self.inbox) or any(r.status not in is_away for r in self.scheduler.requests())

    def _idle_step(self) -> float | None:
        """Every request is with its caller, whose own code may be using the context."""
        self._runner.deliver()
        self.scheduler.drop_absent(self._clock())
        for request in self.scheduler.requests():
            if request.is_cancelled or request.handle.finished:
                self.scheduler.remove(request)
        return _POLL_SECONDS if self.scheduler or self.inbox else None

    def _take_commands(self) -> None:
        while self.inbox:
            self.scheduler.add(self.inbox.popleft())
        for request in self.scheduler.requests():
            if request.is_cancelled:
                self._runner.fail(request, Cancelled())
            elif request.handle.is_lookahead and self._must_give_way(request):
                self.manager.release(request.handle)  # so that its branch counts as idle at once
                self._runner.fail(request, Cancelled())
            elif request.handle.finished:  # its stream is being closed
                _pause(self._take([request]))

    def _must_give_way(self, lookahead: Request) -> bool:
        is_quiet = len(self.scheduler) == 1 and self._clock() - self._last_step >= QUIET_SECONDS
        return not is_quiet or self.manager.deletions.overtook(lookahead.handle)

    def _fail_those_hit_by(self, error: BaseException) -> None:
        placing, decoding = self.scheduler.placing, self._runner.decoding
        self.scheduler.placing, self._runner.decoding = None, []
        hit = [placing] if placing else decoding
        is_for_all = not hit or isinstance(error, ClosedError)
        waiting = self._take_all() if is_for_all else self._take(hit)
        for request in waiting:
            self._runner.fail(request, error)
        if not (waiting or isinstance(error, ClosedError)):
            log.warning("a step that no request was waiting for failed: %r", error)

    def _take_all(self) -> list[Request]:
        requests = self._take(self.scheduler.requests())
        while self.inbox:
            requests.append(self.inbox.popleft())
        return requests

    def _take(self, requests: list[Request]) -> list[Request]:
        """Remove them from the scheduler. Returns those whose callers are waiting for an output."""
        self._runner.deliver()
        for request in requests:
            self.scheduler.remove(request)
        with_callers = Status.PAUSED, Status.PREFETCHING, Status.FINISHED
        return [request for request in requests if request.status not in with_callers]


def _pause(requests: list[Request]) -> None:
    """Return requests that have left the scheduler to their callers."""
    for request in requests:
        request.hand_back(Status.PAUSED)
