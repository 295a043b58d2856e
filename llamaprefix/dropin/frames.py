"""Which request the calling thread is working on.

Upstream's code reads and writes `self.n_tokens` and the like. Those attributes are properties
of the request in the thread's current frame, or of the latest request outside any frame. A
stream enters its frame each time that it is advanced, in whichever thread that happens.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from enum import Enum, auto
from typing import Any, TypeVar

from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.dropin.request import Request

T = TypeVar("T")


class Phase(Enum):
    HANDLER = auto()  # a chat handler or `embed`, which may use the context directly
    RENDER = auto()  # a chat handler that is run only to see its prompt
    COMPLETION = auto()
    GENERATE = auto()
    CALL = auto()  # one low-level call


class Frame:
    __slots__ = ("_frames", "_outer", "holds_engine", "phase", "request")

    def __init__(self, frames: Frames, request: Request, phase: Phase) -> None:
        self._frames = frames
        self._outer = frames.local.frame
        self.request = request
        self.phase = phase
        self.holds_engine = False

    def __enter__(self) -> Frame:
        self._frames.lifetime.__enter__()
        self._frames.local.frame = self
        return self

    def __exit__(self, *exception: object) -> None:
        self._frames.local.frame = self._outer
        if self.holds_engine:
            self._frames.backend.guard.lock.release()
        self._frames.lifetime.__exit__()

    def hold_engine(self) -> None:
        """Keep other threads out until this frame is left."""
        if not self.holds_engine:
            self.holds_engine = self._frames.backend.guard.lock.acquire()


class _Local(threading.local):
    frame: Frame | None = None


class Frames:
    """One for each `Llama` object, those from `with_cache` included."""

    backend: Backend  # set once the model is loaded, if the cache is on

    def __init__(self, lifetime: Lifetime, latest: Request) -> None:
        self.lifetime = lifetime
        self.latest = latest
        self.local = _Local()
        self._lock = threading.RLock()

    def current(self) -> Request:
        frame = self.local.frame
        return self.latest if frame is None else frame.request

    def to_change(self) -> Request:
        """As `current`, but an open stream's request is copied, so that the stream goes on."""
        frame = self.local.frame
        if frame is not None:
            return frame.request
        if self.latest.running:
            self.show(self.backend.copy_request(self.latest))
        return self.latest

    def enter(self, request: Request, phase: Phase) -> Frame:
        return Frame(self, request, phase)

    def within(self, *phases: Phase) -> Request | None:
        frame = self.local.frame
        return frame.request if frame is not None and frame.phase in phases else None

    def begin(self, *, running: bool = True) -> Request:
        with self._lock:
            latest = self.latest
            request = self.backend.new_request(latest.options, latest, inherit=not latest.running)
            request.running = running
            self.show(request)
        return request

    def end(self, request: Request) -> None:
        request.running = False
        self.backend.guard.finish(request.cursor)

    def show(self, request: Request) -> None:
        """Make `request` the latest, whose state the instance shows."""
        with self._lock:
            previous, self.latest = self.latest, request
        if previous is not request and not previous.running:
            self.end(previous)

    def unwind(self, request: Request) -> None:
        """Leave a frame of `request` that an interrupt stranded, by arriving as it was left."""
        while (frame := self.local.frame) is not None and frame.request is request:
            frame.__exit__()

    def drive(
        self, stream: Iterator[T], request: Request, phase: Phase, *, owner: bool
    ) -> Generator[T, Any, None]:
        """`stream`, advanced inside its frame. Its `owner` ends the request with it."""

        def driven() -> Generator[Any, Any, None]:
            try:
                sent = yield
                while True:
                    if owner:
                        self.show(request)
                    with self.enter(request, phase):
                        try:
                            item = next(stream) if sent is None else stream.send(sent)  # type: ignore[attr-defined]
                        except StopIteration:
                            return
                    sent = yield item
            except KeyboardInterrupt:
                if owner:
                    self.unwind(request)
                raise
            finally:
                if owner:
                    self.end(request)

        generator = driven()
        next(generator)  # only a started generator runs its `finally` when it is dropped
        return generator
