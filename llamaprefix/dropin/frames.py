"""Which call the current thread is working on.

Upstream's code reads and writes `self.n_tokens` and the like. Those attributes are properties
of the call in the thread's current frame, or of the latest call outside any frame. A stream
enters its frame each time that it is advanced, in whichever thread that happens.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from enum import Enum, auto
from typing import Any, TypeVar

from llamaprefix import forking
from llamaprefix.dropin import lending
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.call import Call
from llamaprefix.engine.lifetime import Lifetime

T = TypeVar("T")


class Phase(Enum):
    HANDLER = auto()  # a chat handler or `embed`, which may use the context directly
    RENDER = auto()  # a chat handler that is run only to see its prompt
    COMPLETION = auto()
    GENERATE = auto()
    CALL = auto()  # one low-level call


class Frame:
    __slots__ = ("call", "holds_engine", "phase")

    def __init__(self, call: Call, phase: Phase) -> None:
        self.call = call
        self.phase = phase
        self.holds_engine = False


class _Local(threading.local):
    frame: Frame | None = None


class Frames:
    """One for each `Llama` object, those from `with_cache` included."""

    backend: Backend  # set once the model is loaded, if the cache is on

    def __init__(self, lifetime: Lifetime, latest: Call) -> None:
        self.lifetime = lifetime
        self.latest = latest
        self.local = _Local()
        self._lock = forking.fork_safe_lock()

    def current(self) -> Call:
        frame = self.local.frame
        return self.latest if frame is None else frame.call

    def to_change(self) -> Call:
        """As `current`, but an open stream's call is copied, so that the stream goes on."""
        frame = self.local.frame
        if frame is not None:
            return frame.call
        if self.latest.running:
            self.show(self.backend.copy_call(self.latest))
        return self.latest

    def run(self, call: Call, phase: Phase, work: Callable[..., T], *args: Any) -> T:
        """Do `work` in a frame. As with `Lifetime.use`, no interrupt can leave the frame open."""
        local = self.local
        outer, frame = local.frame, Frame(call, phase)
        try:
            local.frame = frame
            result = self.lifetime.use(work, *args)
            if outer is None and self.backend.manager.guard and phase is not Phase.RENDER:
                lending.before_returning(self.backend, call)
            return result
        finally:
            local.frame = outer
            if frame.holds_engine:
                try:  # noqa: SIM105
                    self.backend.manager.lock.mutex.release()
                except RuntimeError:  # it was interrupted while it waited for the lock
                    pass

    def hold_engine(self) -> None:
        """Keep other threads out until the current frame, if there is one, is left."""
        frame, lock = self.local.frame, self.backend.manager.lock
        if frame is not None and not lock.is_held_here():
            frame.holds_engine = True
            lock.acquire()

    def within(self, *phases: Phase) -> Call | None:
        frame = self.local.frame
        return frame.call if frame is not None and frame.phase in phases else None

    def begin(self, *, running: bool = True) -> Call:
        with self._lock:
            latest = self.latest
            call = self.backend.new_call(latest.options, latest, inherit=not latest.running)
            call.running = running
            self.show(call)
        return call

    def end(self, call: Call) -> None:
        was_running, call.running = call.running, False
        self.backend.loop.release(call.handle)
        if was_running and self.backend.manager.guard:
            lending.after_ending(self.backend, call)

    def show(self, call: Call) -> None:
        """Make `call` the latest, whose state the instance shows."""
        with self._lock:
            previous, self.latest = self.latest, call
        if previous is not call and not previous.running:
            self.end(previous)

    def drive(
        self,
        stream: Iterator[T],
        call: Call,
        phase: Phase,
        *,
        owner: bool,
        then: Callable[[], None] | None = None,
    ) -> Generator[T, Any, None]:
        """`stream`, advanced inside its frame. Its `owner` ends the call with it.

        `then` runs if the stream is read to its end.
        """

        def driven() -> Generator[Any, Any, None]:
            try:
                sent = yield
                while True:
                    if owner:
                        self.show(call)
                    try:
                        if sent is None:
                            item = self.run(call, phase, next, stream)
                        else:
                            item = self.run(call, phase, stream.send, sent)  # type: ignore[attr-defined]
                    except StopIteration:
                        break
                    sent = yield item
            finally:
                if owner:
                    self.end(call)
            if then is not None:
                then()

        generator = driven()
        next(generator)  # only a started generator runs its `finally` when it is dropped
        return generator
