"""Running a step: decode each batch, then sample, and tell the callers."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from llamaprefix.cache.executor import Decoding
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.engine.context import Logits
from llamaprefix.scheduler import batching
from llamaprefix.scheduler.batching import TILE, Batch
from llamaprefix.scheduler.request import Output, Request, Status
from llamaprefix.scheduler.scheduler import TOKENS_PER_SECOND, Scheduler

CHUNK_SECONDS = 0.1  # how long a long prefill may keep the other requests waiting
RUN_AHEAD = 8  # outputs that a stream in a shared batch may get ahead of its reader


class Runner:
    """Decodes what the scheduler has chosen, and takes each request one step on.

    It owns only its estimate of the prefill's speed. Only the engine loop calls it.
    """

    def __init__(
        self, manager: KVCacheManager, scheduler: Scheduler, clock: Callable[[], float]
    ) -> None:
        self.decoding: list[Request] = []  # an exception from `run` belongs to these
        self._manager = manager
        self._scheduler = scheduler
        self._clock = clock
        self._tiles = 1  # how many fit in a chunk's time

    def run(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.remaining:  # a warm-up that was cached whole
                self._advance(request, None)
        requests = [request for request in requests if request.status is Status.RUNNING]
        chunk = None
        if len(self._scheduler.running) > 1:
            chunk = self._tiles * TILE
            requests.sort(key=lambda each: each.arrival + each.remaining / TOKENS_PER_SECOND)
        for batch in batching.batches(requests, self._manager.engine.n_batch, chunk):
            self.decoding = batch.requests
            self._decode(batch)
        self.decoding = []

    def fail(self, request: Request, error: BaseException) -> None:
        self._scheduler.remove(request)
        request.status = Status.FINISHED
        request.outputs.put(Output(request.status, request.n_computed, request.tokens, (), error))

    def _decode(self, batch: Batch) -> None:
        requests, length = batch
        parts = [_part(request, length) for request in requests]
        started = time.perf_counter()
        logits = self._manager.decode(parts)
        seconds = time.perf_counter() - started
        if length >= TILE and len(requests) == 1:
            self._tiles = max(1, int(CHUNK_SECONDS / seconds * length / TILE))
        for request, rows in zip(requests, logits, strict=True):
            start = request.n_computed
            request.n_computed += length
            if start < request.n_prompt:
                request.prefill_seconds += seconds
            try:
                if request.on_rows is not None:
                    request.on_rows(start, rows)
                self._advance(request, rows[-1] if len(rows) else None)
            except Exception as error:  # as from a grammar, which is this request's own
                self.fail(request, error)

    def _advance(self, request: Request, logits: Logits | None) -> None:
        """Act on the logits after the request's last computed token."""
        if request.remaining:
            # One that has lost work goes on to its end, or two could undo each other forever.
            if request.reports_progress and not request.handle.lost_work:
                self._send(request, Status.PAUSED)
        elif request.reply is None:
            request.logits = None if logits is None else logits.copy()
            self._send(request, Status.FINISHED)
            request.status = Status.PAUSED  # its handle keeps the place, for the next `eval`
        else:
            assert logits is not None
            self._generate(request, logits)

    def _generate(self, request: Request, logits: Logits) -> None:
        reply = request.reply
        assert reply is not None and request.sample is not None
        is_first = request.n_computed == request.n_prompt
        token = request.sample(request.tokens, logits)
        texts = reply.add(token)
        request.append(token)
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

    def _send(self, request: Request, status: Status, texts: Sequence[str] = ()) -> None:
        if status is not Status.RUNNING:
            request.status, request.since = status, self._clock()
        request.outputs.put(Output(status, request.n_computed, request.tokens, texts))


def _part(request: Request, length: int) -> Decoding:
    branch, start = request.handle.resident(), request.n_computed
    assert branch is not None and branch.length == start
    is_last = request.remaining == length
    rows = length if request.on_rows else int(is_last and request.wants_logits)
    return Decoding(branch, request.handle, start, request.tokens[start : start + length], rows)
