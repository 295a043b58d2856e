"""Stock's `reset` and `eval`, done for one request through the cache."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import Protocol

import numpy as np

from llamaprefix.config import CacheConfig
from llamaprefix.core.branch import Cursor
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.dropin.request import Bequest, Request, Scores
from llamaprefix.engine.context import Logits
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import PromptError, StateError
from llamaprefix.insight.watch import Watch
from llamaprefix.report import Reason, Report
from llamaprefix.runtime import flushing
from llamaprefix.runtime.forking import survive_forks
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.lending import Lender
from llamaprefix.runtime.options import Options
from llamaprefix.runtime.scheduler import Scheduler


class Witness(Protocol):
    """Hears of every request on the model, for a test's assertions."""

    def on_report(self, report: Report) -> None: ...
    def on_sample(self, tokens: Tokens, logits: Logits, report: Report | None) -> None: ...


class Backend:
    """One for each loaded model, shared with every `with_cache` of it."""

    def __init__(self, scheduler: Scheduler, config: CacheConfig, *, logits_all: bool) -> None:
        self.scheduler = scheduler
        self.config = config
        self.guard = scheduler.guard
        self.lender = Lender(scheduler)
        self.memory = scheduler.guard.executor.memory
        self.n_ctx = scheduler.n_ctx
        self.n_vocab = scheduler.guard.executor.engine.n_vocab
        self._logits_all = logits_all
        self._decoded_uncached = 0
        self._watch = Watch()
        self.witnesses: list[Witness] = []
        if self.guard.persister is not None:
            atexit.register(self._flush_at_exit)
            survive_forks(self.guard)

    def close(self, then: Callable[[], None]) -> None:
        persister = self.guard.persister
        if persister is not None and persister.thread is threading.current_thread():
            # The garbage collector has interrupted the writer, which may be inside the engine.
            threading.Thread(target=self.close, args=[then], daemon=False).start()
            return
        atexit.unregister(self._flush_at_exit)
        try:
            flushing.finish_writing(self.scheduler)
        finally:
            self.guard.close()
            then()

    def _flush_at_exit(self) -> None:
        """The model stays open, since other exit handlers may still use it."""
        persister = self.guard.persister
        flushing.finish_writing(self.scheduler)
        if persister is not None and persister.thread is not None:
            persister.thread.join()  # frozen by the interpreter, it could hold the lock forever

    def new_request(self, options: Options, latest: Request, *, inherit: bool) -> Request:
        """An empty request. With `inherit` it takes over what `latest` has finished with."""
        request = Request(options, np.zeros(self.n_ctx, np.int32), scores=latest.scores)
        request.cursor = Cursor(options.namespace, options.store)
        if not inherit:  # the pages of np.zeros cost nothing until they are written
            rows = self.n_ctx if self._logits_all else len(latest.scores.array)
            request.scores = Scores(np.zeros((rows, self.n_vocab), np.float32))
        if inherit:
            request.sampler = latest.sampler
            if latest.bequest is not Bequest.NONE:
                _copy_tokens(latest, request)
                request.guest, request.bequest = latest.guest, latest.bequest
                request.epoch = latest.epoch
        return request

    def copy_request(self, running: Request) -> Request:
        """A request with the same tokens, for low-level calls made beside an open stream."""
        request = self.new_request(running.options, running, inherit=False)
        _copy_tokens(running, request)
        request.cursor.keys = running.cursor.keys
        if running.guest is not None:
            request.guest = self.lender.copy(running.guest)
        if self._logits_all:
            request.scores.align(request.tokens, 0)
        return request

    def reset(self, request: Request) -> None:
        self.guard.finish(request.cursor)
        request.cursor = Cursor(request.options.namespace, request.options.store)
        request.n_tokens = request.evaluated = 0
        request.requires_eval = True
        request.logits = request.guest = None
        request.bequest = Bequest.NONE

    def open_generation(self, request: Request, prompt: Tokens) -> None:
        """Start from nothing, unless the request has state that the cache can't give it."""
        bequest, request.bequest = request.bequest, Bequest.NONE
        shared = common_prefix(request.tokens, prompt)
        if bequest is Bequest.LOADED:
            goes_on, request.bequest = self._is_worth_staying(request, prompt, shared), bequest
        else:
            goes_on = bequest is Bequest.NONE or shared == request.n_tokens
        if request.guest is None or not goes_on:
            self.reset(request)

    def eval(self, request: Request, ids: object) -> None:
        new = as_tokens(ids, self.n_vocab)
        start, stop = request.n_tokens, request.n_tokens + len(new)
        if not 0 <= start <= stop <= self.n_ctx:
            raise PromptError(f"Requested tokens ({stop}) exceed context window of {self.n_ctx}")
        if len(new):
            self.notice_foreign_tokens(request)
            request.evaluated, request.logits = start, None
            request.input_ids[start:stop] = new
            self._evaluate(request, start, stop)
        request.opens_generation = False

    def logits(self, request: Request, index: int) -> Logits:
        """Row `index` of the last `eval`, counted from its end as `llama_sampler_sample` does."""
        if index != -1:
            if not (self._logits_all and -request.n_tokens <= index < 0):
                raise StateError(
                    "there are no logits at that index; only logits_all=True keeps all"
                )
            position = request.n_tokens + index
            self.fill_scores(request, position, position + 1)
            row: Logits = request.scores.array[position]
            return row
        self.notice_foreign_tokens(request)
        if request.logits is None or request.evaluated != request.n_tokens:
            self._evaluate(request, request.n_tokens - 1, request.n_tokens, announce=False)
        assert request.logits is not None
        return request.logits

    def fill_scores(self, request: Request, start: int, stop: int) -> None:
        """Decode again the reused tokens of [start, stop), now that their logits are read."""
        if not self._logits_all or request.guest is not None:
            return
        if len(missing := request.scores.missing(start, min(stop, request.evaluated))):
            tokens = request.input_ids[: missing[-1] + 1]
            job = Job(tokens=tokens, limit=int(missing[0]), on_rows=request.scores.write)
            cursor = self.cursor_beside(request)
            try:
                self.scheduler.evaluate(cursor, job)
            finally:
                self.guard.finish(cursor)

    def rewind(self, request: Request, length: int) -> bool:
        if request.guest is not None:
            return self.lender.rewind(request.guest, length)
        self.scheduler.rewind(request.cursor, length)
        return True

    def borrow(self, request: Request) -> None:
        """Give the request sequence 0 and the engine to itself, from now on."""
        if request.guest is None:
            tokens = request.input_ids[: min(request.n_tokens, request.evaluated)]
            request.guest = self.lender.admit(self.cursor_beside(request), tokens)
        else:
            self.lender.resume(request.guest)

    def cursor_beside(self, request: Request) -> Cursor:
        """A cursor that finds only exact state, even if the request's was shifted."""
        return Cursor(request.options.namespace, request.options.store)

    def notice_foreign_tokens(self, request: Request) -> None:
        if request.guest is None and request.n_tokens > request.evaluated:
            adopted = self.lender.adopt(request.cursor, request.evaluated, request.n_tokens)
            (request.guest, request.logits), request.evaluated = adopted, request.n_tokens

    def _is_worth_staying(self, request: Request, prompt: Tokens, shared: int) -> bool:
        """Loaded state saves a prefill, but nothing on top of it is cached. So stay on it only
        until as much has been decoded there as moving to the cache would cost."""
        if request.epoch != self.scheduler.epoch or not request.options.reuse:
            return False
        job = Job(tokens=prompt, limit=len(prompt) - 1, is_prompt=True)
        moving = shared - self.scheduler.preview(request.options.namespace, job).cached_tokens
        stays = self._decoded_uncached < moving
        self._decoded_uncached = self._decoded_uncached + len(prompt) - shared if stays else 0
        return stays

    def _evaluate(self, request: Request, start: int, stop: int, *, announce: bool = True) -> None:
        options = request.options
        tokens = request.input_ids[:stop]
        job = Job(tokens=tokens, position=start, limit=stop - 1, cancel=options.cancel)
        if self._logits_all:
            self._ask_for_rows(request, job)
        if not options.reuse:
            job.limit, job.reuse = start, False
        if announce and (request.opens_generation or start == 0):
            job.is_prompt, job.stable = start == 0, request.stable
        if announce and (request.opens_generation or not request.running):
            job.on_progress = options.on_progress

        if request.guest is None:
            self.scheduler.evaluate(request.cursor, job)
        else:
            self.lender.evaluate(request.guest, job)
            if request.opens_generation and request.bequest is Bequest.LOADED:
                job.report = Report(
                    prompt_tokens=stop,
                    matched_tokens=start,
                    engine_tokens=start,
                    reason=Reason.EXTENDED,
                )
        if request.guest is not None or request.cursor.is_approximate():
            request.scores.epoch = None
        request.n_tokens = request.evaluated = stop
        request.logits, request.requires_eval = job.logits, False
        if job.report is not None:
            request.report = report = job.final_report(request.chat)
            self._watch.note(report)
            for witness in self.witnesses.copy():
                witness.on_report(report)
            if options.on_report is not None:
                options.on_report(report)

    def _ask_for_rows(self, request: Request, job: Job) -> None:
        scores, stop = request.scores, len(job.tokens)
        if scores.epoch != self.scheduler.epoch and job.position == 0:
            scores.known[:], scores.epoch = False, self.scheduler.epoch
        if scores.handed_out:
            scores.known[job.position :] = False
        scores.align(job.tokens, job.position)
        job.on_rows = scores.write
        if not request.opens_generation or request.echoes:
            job.limit = int(scores.missing(job.position, stop).min(initial=stop - 1))


def _copy_tokens(source: Request, target: Request) -> None:
    target.input_ids[: source.n_tokens] = source.tokens
    target.n_tokens, target.evaluated = source.n_tokens, source.evaluated
    target.logits, target.requires_eval = source.logits, source.requires_eval
