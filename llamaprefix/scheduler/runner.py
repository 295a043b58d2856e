"""Running a step: decode each batch, then sample, and tell the callers."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from llamaprefix.cache.executor import Decoding
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.engine.context import Logits
from llamaprefix.scheduler import batching
from llamaprefix.scheduler.batching import TILE, Batch
from llamaprefix.scheduler.request import Output, Request, Status
from llamaprefix.scheduler.scheduler import TOKENS_PER_SECOND, Scheduler

CHUNK_SECONDS = 0.1  # how long a long prefill may keep the other requests waiting
RUN_AHEAD = 8  # outputs that a stream in a shared batch may get ahead of its reader
_NO_ROWS: Logits = np.empty((0, 0), np.float32)


class Runner:
    """Decodes what the scheduler has chosen, and takes each request one step on.

    It owns the outbox. A streamed token waits there until the next decode begins, since a reader
    that woke any sooner would compete with the loop for the GIL. Only the engine loop calls it.
    """

    def __init__(
        self, manager: KVCacheManager, scheduler: Scheduler, clock: Callable[[], float]
    ) -> None:
        self.decoding: list[Request] = []  # an exception from `run` belongs to these
        self._manager = manager
        self._scheduler = scheduler
        self._clock = clock
        self._outbox: list[tuple[Request, Output]] = []
        self._tiles = 1  # how many fit in a chunk's time

    def run(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.remaining:  # a warm-up that was cached whole
                self._advance(request, _NO_ROWS)
        requests = [request for request in requests if request.status is Status.RUNNING]
        chunk = None
        if len(self._scheduler.running) > 1:
            chunk = self._tiles * TILE
            requests.sort(key=lambda each: each.arrival + each.remaining / TOKENS_PER_SECOND)
        for batch in batching.batches(requests, self._manager.engine.n_batch, chunk):
            self.decoding = batch.requests
            self._decode(batch)
        self.decoding = []

    def deliver(self) -> None:
        """Empty the outbox. Call it before anything but a decode that may take time."""
        outbox, self._outbox = self._outbox, []
        for request, output in outbox:
            request.outputs.put(output)

    def fail(self, request: Request, error: BaseException) -> None:
        self._scheduler.remove(request)
        self._send(request, Status.FINISHED, error=error)

    def _decode(self, batch: Batch) -> None:
        requests, length = batch
        parts = [_part(request, length) for request in requests]
        self.deliver()
        started = time.perf_counter()
        logits = self._manager.decode(parts)
        seconds = time.perf_counter() - started
        if length >= TILE and len(requests) == 1:
            self._tiles = max(1, int(CHUNK_SECONDS / seconds * length / TILE))
        # Sampling sweeps the CPU's caches, so the bookkeeping is quicker in a pass of its own.
        for work in (partial(self._take_logits, length, seconds), self._advance):
            for request, rows in zip(requests, logits, strict=True):
                try:
                    if request.status is Status.RUNNING:
                        work(request, rows)
                except Exception as error:  # as from a grammar, which is this request's own
                    self.fail(request, error)

    def _take_logits(self, length: int, seconds: float, request: Request, rows: Logits) -> None:
        start = request.n_computed
        request.n_computed += length
        if start < request.n_prompt:
            request.prefill_seconds += seconds
        if request.on_rows is not None:
            request.on_rows(start, rows)
        if request.sample is not None and not request.remaining:
            request.append(request.sample(request.tokens, rows[-1]))

    def _advance(self, request: Request, rows: Logits) -> None:
        """Tell the caller what it needs to know of the step, and finish or pause the request."""
        if request.reply is not None and len(rows):
            self._extend_reply(request, rows[-1])
        elif request.remaining:
            # One that has lost work goes on to its end, or two could undo each other forever.
            if request.reports_progress and not request.handle.lost_work:
                self._send(request, Status.PAUSED)
        else:
            request.logits = rows[-1].copy() if len(rows) else None
            self._send(request, Status.FINISHED)
            request.status = Status.PAUSED  # its handle keeps the place, for the next `eval`

    def _extend_reply(self, request: Request, logits: Logits) -> None:
        reply = request.reply
        assert reply is not None
        is_first = request.n_computed == request.n_prompt
        texts = reply.add(request.tokens.item(-1))
        if reply.finish_reason is not None:
            request.logits = logits.copy()
            self._scheduler.remove(request)
            self._send(request, Status.FINISHED, texts)
        elif is_first and request.reports_progress:
            self._send(request, Status.PAUSED, texts)
        elif request.streams and texts:
            status = Status.RUNNING if self._may_run_ahead(request) else Status.PAUSED
            self._send(request, status, texts)
        elif is_first:
            self._send(request, Status.RUNNING)  # so that the caller gets its report now

    def _may_run_ahead(self, request: Request) -> bool:
        """A stream that is alone decodes only when it is read, as stock's does."""
        is_read_at_once = request.cancel is not None  # by a worker of `AsyncLlama`
        is_shared = len(self._scheduler.running) > 1
        return is_read_at_once or (is_shared and request.outputs.qsize() < RUN_AHEAD)

    def _send(
        self,
        request: Request,
        status: Status,
        texts: Sequence[str] = (),
        error: BaseException | None = None,
    ) -> None:
        output = Output(status, request.n_computed, request.tokens, texts, error)
        self._outbox.append((request, output))
        if status is not Status.RUNNING:
            request.status, request.since = status, self._clock()
            self.deliver()


def _part(request: Request, length: int) -> Decoding:
    branch, start = request.handle.resident(), request.n_computed
    assert branch is not None and branch.length == start
    is_last = request.remaining == length
    rows = length if request.on_rows else int(is_last and request.wants_logits)
    return Decoding(branch, request.handle, start, request.tokens[start : start + length], rows)
