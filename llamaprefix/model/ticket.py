"""A request that has no thread of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Executor

from llamaprefix.errors import Cancelled, StateError
from llamaprefix.scheduler import prefetch
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.request import Output, Request, Status

Sink = Callable[[Output], None]  # it is called in a step, so it must only pass the output on


class Ticket:
    """Does for a submitted request what a blocked caller would: it fetches and retries.

    That work runs on `workers`. The sink gets the other outputs, up to one that is FINISHED.
    """

    def __init__(self, loop: EngineLoop, request: Request, sink: Sink, workers: Executor) -> None:
        self._loop = loop
        self.request = request
        self._sink = sink
        self._workers = workers
        self._failures = 0
        request.send = self._take
        request.arrival = time.perf_counter()

    def start(self) -> None:
        prefetch.look_up(self._loop.manager, self.request)
        self._loop.submit(self.request)

    def close(self) -> None:
        """End the request, at its next step if it is still running. What it decoded is kept."""
        self.request.abort()
        self._loop.release(self.request.handle)

    def _take(self, output: Output) -> None:
        if output.status is Status.PREFETCHING or isinstance(output.error, StateError):
            self._workers.submit(self._resume, output.error)
            return
        if output.status is Status.FINISHED:  # so that no cycle keeps its tokens and images
            self.request.send = self.request.outputs.put
        self._sink(output)

    def _resume(self, error: BaseException | None) -> None:
        loop, request = self._loop, self.request
        try:
            if error is None:
                try:
                    prefetch.read(loop.manager, request)
                except StateError as unreadable:
                    error = unreadable
            if isinstance(error, StateError):
                self._failures += 1
                loop.prepare_retry(request, error, self._failures)
            loop.submit(request)
        except (Exception, Cancelled) as failure:
            self.close()
            request.send = request.outputs.put
            self._sink(Output(Status.FINISHED, request.n_computed, request.tokens, error=failure))
