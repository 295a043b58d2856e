"""Running a step: decode each batch, then sample, and tell the callers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llamaprefix.cache.decoding import Decoding
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.context import NO_ROWS, TILE
from llamaprefix.engine.protocol import Logits
from llamaprefix.scheduler.batching import Batch, prefill_batches
from llamaprefix.scheduler.drafts import Drafter
from llamaprefix.scheduler.request import Output, Request, Status
from llamaprefix.scheduler.scheduler import TOKENS_PER_SECOND, Scheduler

CHUNK_SECONDS = 0.1  # how long a long prefill may keep the other requests waiting
LOOKAHEAD_SECONDS = 0.03  # the same for a lookahead, and a request that arrives meanwhile
_LEAST_SECONDS = 1e-6  # a coarse clock may not tick during a decode
MOST_STEPS = 32  # in a row without the scheduler
_MOST_SHARED_STEPS = 16  # after which their cells are defragmented
STREAM_SECONDS = 0.015  # where steps are quicker, a token may wait so long to go out with others
RUN_AHEAD = 8  # outputs that a stream in a shared batch may get ahead of its reader


class Runner:
    """Decodes what the scheduler has chosen, and takes each request one step on.

    It owns the outbox. A streamed token waits there until the next decode begins, since a reader
    that woke any sooner would compete with the loop for the GIL. Only the engine loop calls it.
    """

    def __init__(
        self, manager: KVCacheManager, scheduler: Scheduler, clock: Callable[[], float]
    ) -> None:
        self.decoding: list[Request] = []  # an exception from `run` belongs to these
        self.steps = 1  # that the last `run` took
        self.drafter = Drafter(manager)
        self._manager = manager
        self._scheduler = scheduler
        self._clock = clock
        self._outbox: list[tuple[Request, Output]] = []
        self._tiles = 1  # how many fit in a chunk's time
        self._lookahead_tokens = 2  # the same for a lookahead's chunk

    def run(self, requests: list[Request], is_quiet: Callable[[], bool] | None = None) -> None:
        """With `is_quiet`, which says that nobody else wants a turn, it may take several steps."""
        self.steps = 1
        for request in requests:
            if request.moves:
                self._move(request)
            if not request.remaining:  # a warm-up that was cached whole
                self._advance(request, NO_ROWS)
        streams = [request for request in requests if request.remaining == 1]
        prefills = [request for request in requests if request.remaining > 1]
        self.decoding = streams
        batches = self.drafter.batches(streams, sum(each.remaining for each in prefills))
        if is_quiet and batches == [Batch(requests, 1)] and self._can_multi_step(streams):
            batches = self._multi_step(streams, is_quiet)
        for batch in batches:
            self._decode(batch)
        for batch in self._prefill_batches(prefills) if prefills else ():
            self._decode(batch)
        self.decoding = []

    def deliver(self) -> None:
        """Empty the outbox. Call it before anything but a decode that may take time."""
        outbox, self._outbox = self._outbox, []
        for request, output in outbox:
            request.send(output)

    def fail(self, request: Request, error: BaseException) -> None:
        self._scheduler.remove(request)
        self._send(request, Status.FINISHED, error=error)

    def _move(self, request: Request) -> None:
        """Take the moves that the prefill has reached."""
        decoding, self.decoding = self.decoding, [request]
        started = time.perf_counter()
        moves, request.moves = request.moves, []  # after a failure, the rest is decoded
        request.n_computed = self._manager.move(request.handle, moves, request.tokens)
        request.moves = [move for move in moves if move.start > request.n_computed]
        request.read_seconds += time.perf_counter() - started
        self.decoding = decoding

    def _prefill_batches(self, prefills: list[Request]) -> Iterator[Batch]:
        n_batch, chunk = self._manager.engine.n_batch, None
        if prefills[0].handle.is_lookahead:
            n_batch = min(n_batch, self._lookahead_tokens)
        elif len(self._scheduler.running) > 1:
            chunk = self._tiles * TILE
            prefills.sort(key=lambda each: each.arrival + each.remaining / TOKENS_PER_SECOND)
        return prefill_batches(prefills, n_batch, chunk)

    def _can_multi_step(self, streams: list[Request]) -> bool:
        return self._manager.guard is None and all(
            request.room_to_draft
            and not (request.params.on_rows or request.handle.checkpoints)
            and self._manager.can_continue(
                request.handle, request.n_computed, MOST_STEPS * len(streams)
            )
            for request in streams
        )

    def _multi_step(self, streams: list[Request], is_quiet: Callable[[], bool]) -> list[Batch]:
        """Generate until anything changes, and only then enter the tokens in the cache's records.

        A decode sweeps the CPU's caches, so scheduling and bookkeeping after each cost far more
        than their code suggests. Returns the batches with drafts that are to come next, if any.
        """
        parts, plain = [_part(request, 1) for request in streams], Batch(streams, 1)
        most = MOST_STEPS if len(streams) == 1 else _MOST_SHARED_STEPS
        drafter, following = self.drafter, list[Batch]()
        self.steps = 0
        self.deliver()
        started = delivered = time.perf_counter()

        def sample(logits: list[Logits]) -> list[Tokens]:
            nonlocal started, delivered
            if drafter.guesses:
                seconds = max(time.perf_counter() - started, _LEAST_SECONDS)
                drafter.note_decode(plain, len(streams), seconds)
            self.steps += 1
            tokens, goes_on = [], self.steps < most
            for request, rows in zip(streams, logits, strict=True):
                request.n_computed += 1
                try:
                    request.append(request.params.sample(request.tokens, rows[0]))  # type: ignore[misc]
                    if request.guess is not None:
                        drafter.note_sampled(request, 1)
                    self._extend_reply(request, rows[0])
                except Exception as error:
                    self.fail(request, error)
                is_wanted = not (request.is_cancelled or request.handle.finished)
                goes_on &= is_wanted and request.status is Status.RUNNING
                tokens.append(request.tokens[-1:])
            if not (goes_on and is_quiet()):
                return []
            if drafter.credit > 0:
                chosen = drafter.batches(streams, reserved=self.steps * len(streams))
                if chosen != [plain]:
                    following.extend(chosen)
                    return []
            before, started = started, time.perf_counter()
            next_chance = started + (started - before)
            if next_chance - delivered > STREAM_SECONDS:
                self.deliver()
                started = delivered = time.perf_counter()
            return tokens

        for part in parts:
            part.is_draft = True  # so that recovery trusts none of their cells
        self._manager.generate(parts, sample)
        for request, part in zip(streams, parts, strict=True):
            part.tokens = request.tokens[part.start : part.start + self.steps]
        self._manager.commit([self.steps] * len(streams))
        return following

    def _decode(self, batch: Batch) -> None:
        self.decoding, length = batch
        parts = [_part(request, length) for request in batch.requests]
        self.deliver()
        started = time.perf_counter()
        logits = self._manager.decode(parts)
        seconds = max(time.perf_counter() - started, _LEAST_SECONDS)

        # Sampling sweeps the CPU's caches, so the bookkeeping is quicker in a pass of its own.
        each = list(zip(batch.requests, parts, logits, strict=True))
        for request, part, rows in each:
            if part.start < request.n_prompt:
                request.prefill_seconds += seconds
                if request.params.prompt is not None:
                    self._manager.reporter.totals["prefilled_tokens"] += length
            request.n_computed += 1 if part.is_draft else length
            self._on_behalf_of(request, self._take_logits, part, rows)
        counts = [request.n_computed - part.start for request, part, _ in each]
        self._manager.commit(counts)
        self._note_speed(batch, parts[0], sum(counts), seconds)
        for (request, part, rows), count in zip(each, counts, strict=True):
            if request.moves and request.status is Status.RUNNING:
                self._move(request)
            self._on_behalf_of(request, self._advance, rows[:count] if part.is_draft else rows)

    def _on_behalf_of(self, request: Request, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if request.status is Status.RUNNING:
                work(request, *arguments)
        except Exception as error:  # as from a grammar, which is this request's own
            self.fail(request, error)

    def _take_logits(self, request: Request, part: Decoding, rows: Logits) -> None:
        if request.params.on_rows is not None and part.image is None:
            request.params.on_rows(part.start, rows)
        if request.params.sample is not None and not request.remaining:
            request.append(request.params.sample(request.tokens, rows[0 if part.is_draft else -1]))
            if part.is_draft:
                self._verify(request, part.tokens[1:].tolist(), rows[1:])
            self.drafter.note_sampled(request, request.n_computed - part.start)

    def _verify(self, request: Request, draft: list[int], rows: Logits) -> None:
        """A guess stays only if it is what was sampled, so drafts never change the text."""
        assert request.params.reply is not None and request.params.sample is not None
        totals = self._manager.reporter.totals
        request.n_drafted += len(draft)
        totals["draft_tokens"] += len(draft)
        for guess, row in zip(draft, rows, strict=True):
            if request.tokens.item(-1) != guess:
                break
            request.texts += request.params.reply.add(guess)
            if request.params.reply.finish_reason is not None:
                break
            request.n_computed += 1
            request.n_accepted += 1
            totals["accepted_tokens"] += 1
            request.append(request.params.sample(request.tokens, row))

    def _note_speed(self, batch: Batch, first: Decoding, kept: int, seconds: float) -> None:
        is_generating = first.rows == batch.length and (first.is_draft or batch.length == 1)
        if is_generating and not first.handle.is_lookahead:
            self.drafter.note_decode(batch, kept, seconds)
            return
        self.drafter.costs.note_prefill()
        if first.handle.is_lookahead:
            self._manager.reporter.totals["lookahead_tokens"] += kept
            if batch.length >= self._lookahead_tokens or seconds > LOOKAHEAD_SECONDS:
                growth = min(2.0, LOOKAHEAD_SECONDS / seconds)
                self._lookahead_tokens = max(1, int(batch.length * growth))
        elif batch.length >= TILE and len(batch.requests) == 1 and first.image is None:
            self._tiles = max(1, int(CHUNK_SECONDS / seconds * batch.length / TILE))
            if self._manager.splicer is not None:
                self._manager.splicer.note_prefill(batch.length, seconds)

    def _advance(self, request: Request, rows: Logits) -> None:
        """Tell the caller what it needs to know of the step, and finish or pause the request."""
        if request.params.reply is not None and len(rows):
            self._extend_reply(request, rows[-1])
        elif request.remaining:
            # One that has lost work goes on to its end, or two could undo each other forever.
            if request.params.on_progress and not request.handle.lost_work:
                self._send(request, Status.PAUSED)
            elif request.params.streams_progress:
                self._send(request, Status.RUNNING)
        else:
            request.logits = rows[-1].copy() if len(rows) else None
            self._send(request, Status.FINISHED)
            request.status = Status.PAUSED  # its handle keeps the place, for the next `eval`

    def _extend_reply(self, request: Request, logits: Logits) -> None:
        reply = request.params.reply
        assert reply is not None
        is_first = request.n_computed == request.n_prompt
        texts, request.texts = request.texts, []
        if reply.finish_reason is None:
            texts += reply.add(request.tokens.item(-1))
        if reply.finish_reason is not None:
            request.logits = logits.copy()
            self._scheduler.remove(request)
            self._send(request, Status.FINISHED, texts)
        elif request.params.drafts_in_caller or (is_first and request.params.on_progress):
            self._send(request, Status.PAUSED, texts)
        elif request.params.streams and texts:
            status = (
                Status.RUNNING
                if request.params.runs_ahead or self._may_run_ahead(request)
                else Status.PAUSED
            )
            self._send(request, status, texts)
        elif is_first:
            self._send(request, Status.RUNNING)  # so that the caller gets its report now

    def _may_run_ahead(self, request: Request) -> bool:
        """A stream that is alone decodes only when it is read, as stock's does."""
        is_shared = len(self._scheduler.running) > 1
        return is_shared and request.outputs.qsize() < RUN_AHEAD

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
    if length > request.remaining:
        guessed = request.guess.tokens[: length - 1] if request.guess else []
        padding = [0] * (length - 1 - len(guessed))
        tokens = np.array([request.tokens.item(-1), *guessed, *padding], np.int32)
        part = Decoding(branch, request.handle, start, tokens, length, is_draft=True)
        part.stays_in_pool = request.stays_in_pool
        return part
    is_last = request.remaining == length
    rows = length if request.params.on_rows else int(is_last and request.params.wants_logits)
    tokens, image = request.tokens[start : start + length], request.image_at(start)
    part = Decoding(branch, request.handle, start, tokens, 0 if image else rows, image=image)
    may_read_the_context = request.params.wants_logits and request.params.sample is None
    part.stays_in_pool = request.stays_in_pool or may_read_the_context
    return part
