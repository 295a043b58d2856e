"""Stock's `reset`, `eval` and generation, done for one call through the engine loop."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, Protocol

import numpy as np

from llamaprefix.cache.expiry import Expiry
from llamaprefix.cache.reporting import Prompt
from llamaprefix.cache.verification import verify_weights
from llamaprefix.config import CacheConfig
from llamaprefix.core import images
from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.core.ngrams import Guess
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.diagnosis import Diagnosis
from llamaprefix.dropin.call import Call, Origin, Scores
from llamaprefix.dropin.lookahead import Lookahead
from llamaprefix.dropin.options import Options
from llamaprefix.dropin.scoring import Scorer
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.engine.context import Logits
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import ClosedError, ContextOverflow, StateError
from llamaprefix.insight.watch import Watch
from llamaprefix.report import Reason, Report
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.exclusive import ExclusiveAccess
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.request import Request, Status

DraftModel = Callable[[Tokens], Any]


class Witness(Protocol):
    """Hears of every request on the model, for a test's assertions."""

    def on_report(self, report: Report) -> None: ...
    def on_sample(self, tokens: Tokens, logits: Logits, report: Report | None) -> None: ...


class Backend:
    """Turns what a `Call` asks for into requests, and their results back into stock's attributes.

    There is one for each loaded model, shared with every `with_cache` of it. It owns the engine
    loop and closes it. Any thread may call it, for a call that the thread is advancing.
    """

    def __init__(
        self,
        loop: EngineLoop,
        config: CacheConfig,
        tokenizer: CheckedTokenizer,
        *,
        logits_all: bool,
    ) -> None:
        self.loop = loop
        self.manager = loop.manager
        self.config = config
        self.tokenizer = tokenizer
        self.exclusive = ExclusiveAccess(loop)
        self.scorer = Scorer(loop)
        self.lookahead = Lookahead(loop, config.ttl) if config.lookahead else None
        self.memory = loop.manager.memory
        self.n_ctx = loop.manager.n_ctx
        self.n_vocab = loop.manager.engine.n_vocab
        self.witnesses: list[Witness] = []
        self._logits_all = logits_all
        self._decoded_uncached = 0
        self._watch = Watch()
        self._expiry = Expiry(self.manager, config.ttl, self.forget_text) if config.ttl else None
        atexit.register(self._at_exit)

    def close(self, then: Callable[[], None]) -> None:
        writer = self.manager.writer
        if self.lookahead is not None:
            self.lookahead.stop(wait=False)
        if self.manager.is_closed:
            then()
        elif (
            self.manager.lock.is_held_here()
            or self.loop.is_own_thread()
            or (self._expiry is not None and self._expiry.thread is threading.current_thread())
            or (writer is not None and writer.is_writing_here())
        ):  # a signal handler or a finalizer has interrupted work that closing must wait for
            threading.Thread(target=self.close, args=[then], daemon=False).start()
        else:
            atexit.unregister(self._at_exit)
            try:
                if not sys.is_finalizing():  # else it was done at exit, and imports now fail
                    self._finish_writing()
            finally:
                self.manager.close()
                then()

    def _at_exit(self) -> None:
        """The model stays open, since other exit handlers may still use it."""
        if self.lookahead is not None:
            self.lookahead.stop(wait=True)
        self.loop.retire_thread()
        self._finish_writing()

    def _finish_writing(self) -> None:
        if self._expiry is not None:
            self._expiry.stop()
        if (writer := self.manager.writer) is not None:
            try:
                with contextlib.suppress(ClosedError):
                    upkeep.flush(self.loop)
            finally:
                writer.stop()

    def forget_text(self, is_deleted: Callable[[str], bool] = lambda _: True) -> None:
        """Let go of the text that those namespaces have outside the cache."""
        self.tokenizer.forget(is_deleted)
        self.scorer.forget(is_deleted)
        if self.lookahead is not None:
            self.lookahead.forget(is_deleted)

    def new_call(self, options: Options, latest: Call, *, inherit: bool) -> Call:
        """An empty call. With `inherit` it takes over what `latest` has finished with."""
        call = Call(options, np.zeros(self.n_ctx, np.int32), scores=latest.scores)
        call.began = options.began or call.began
        call.handle = self.handle_beside(call)
        if not inherit:
            rows = self.n_ctx if self._logits_all else latest.scores.shape[0]
            call.scores = Scores((rows, self.n_vocab))
        if inherit:
            call.sampler = latest.sampler
            if latest.origin is not Origin.NONE:
                _copy_tokens(latest, call)
                call.external, call.origin = latest.external, latest.origin
                call.epoch = latest.epoch
        return call

    def copy_call(self, running: Call) -> Call:
        """A call with the same tokens, for low-level calls made beside an open stream."""
        call = self.new_call(running.options, running, inherit=False)
        _copy_tokens(running, call)
        call.began = call.handle.began = running.began
        call.handle.keys = running.handle.keys
        if running.external is not None:
            call.external = self.exclusive.copy(running.external)
        if self._logits_all:
            call.scores.align(call.tokens, 0)
        return call

    def reset(self, call: Call) -> None:
        self.loop.release(call.handle)
        call.handle = self.handle_beside(call)
        call.n_tokens = call.evaluated = 0
        call.requires_eval = True
        call.logits = call.external = None
        call.origin = Origin.NONE

    def open_generation(self, call: Call, prompt: Tokens) -> None:
        """Start from nothing, unless the call has state that the cache can't give it."""
        origin, call.origin = call.origin, Origin.NONE
        shared = common_prefix(call.tokens, prompt)
        if origin is Origin.LOADED:
            goes_on, call.origin = self._is_worth_staying(call, prompt, shared), origin
        else:
            goes_on = origin is Origin.NONE or shared == call.n_tokens
        if call.external is None or not goes_on:
            self.reset(call)

    def eval(self, call: Call, ids: object) -> None:
        new = as_tokens(ids, self.n_vocab, call.images)
        start, stop = call.n_tokens, call.n_tokens + len(new)
        if not 0 <= start <= stop <= self.n_ctx:
            raise ContextOverflow(stop, self.n_ctx)
        if len(new):
            if not (start or call.running) and self.manager.deletions.overtook(call.handle):
                call.began = next_moment()  # it keeps no token from before the deletion
                self.reset(call)
            self.notice_foreign_tokens(call)
            is_by_hand = start and not call.running and call.external is None
            if is_by_hand and self.manager.guard and self.manager.writer:
                verify_weights(self.manager)  # these tokens are stored with no prompt's check
            call.evaluated, call.logits = start, None
            call.input_ids[start:stop] = new
            self._evaluate(call, start, stop)
        call.opens_generation = False

    def generate(
        self, call: Call, tokens: Tokens, draft_model: DraftModel | None, **fields: Any
    ) -> Generator[str, None, None]:
        """Have the loop generate a reply, and yield its chunks. `fields` are those of a request."""
        self.reset(call)
        call.scores.known[:] = False
        on_progress = call.options.on_progress
        request = self._request(call, tokens, is_prompt=True, **fields)
        request.reports_progress = on_progress is not None
        request.streams_progress = call.options.on_prefill is not None
        on_progress = on_progress or call.options.on_prefill
        request.drafts_in_caller = draft_model is not None and self.manager.state.pool.rollback > 0
        if not request.drafts_in_caller:
            draft_model = None
        if self.witnesses or call.on_sample:
            request.sample = self._watched(request, call)
        with contextlib.closing(self.loop.run(request)) as outputs:
            for output in outputs:
                if call.report is None and on_progress is not None:
                    on_progress(output.n_computed, len(tokens))
                if (stop := output.n_computed) >= max(len(tokens), call.n_tokens):
                    call.input_ids[call.n_tokens : stop] = output.tokens[call.n_tokens : stop]
                    call.n_tokens = call.evaluated = stop
                    call.requires_eval = False
                    if call.report is None:
                        self._announce(call, request.report(call.chat))
                yield from output.texts
                if draft_model and output.status is Status.PAUSED and request.room_to_draft:
                    request.guess = self._ask(draft_model, output.tokens)
        call.logits, call.n_drafted, call.n_accepted = (
            request.logits,
            request.n_drafted,
            request.n_accepted,
        )

    def logits(self, call: Call, index: int) -> Logits:
        """Row `index` of the last `eval`, counted from its end as `llama_sampler_sample` does."""
        if index != -1:
            if not (self._logits_all and -call.n_tokens <= index < 0):
                raise StateError(
                    "there are no logits at that index; only logits_all=True keeps all"
                )
            position = call.n_tokens + index
            self.fill_scores(call, position, position + 1)
            row: Logits = call.scores.array[position]
            return row
        self.notice_foreign_tokens(call)
        if call.logits is None or call.evaluated != call.n_tokens:
            self._evaluate(call, call.n_tokens - 1, call.n_tokens, announce=False)
        assert call.logits is not None
        return call.logits

    def fill_scores(self, call: Call, start: int, stop: int) -> None:
        """Decode again the reused tokens of [start, stop), now that their logits are read."""
        if not self._logits_all or call.external is not None:
            return
        call.scores.align(call.input_ids[: max(call.evaluated, call.n_tokens)], 0)
        if len(missing := call.scores.missing(start, min(stop, call.evaluated))):
            tokens = call.input_ids[: missing[-1] + 1]
            handle, limit = self.handle_beside(call), int(missing[0])
            request = Request(handle=handle, tokens=tokens, limit=limit, on_rows=call.scores.write)
            request.images = call.images
            try:
                self.loop.evaluate(request)
            finally:
                self.loop.release(handle)

    def rewind(self, call: Call, length: int) -> bool:
        if call.external is not None:
            return self.exclusive.rewind(call.external, length)
        self.manager.call(lambda: self.manager.rewind(call.handle, length))
        return True

    def take_engine(self, call: Call) -> None:
        """Give the call sequence 0 and the engine to itself, from now on."""
        if call.external is None:
            tokens = call.input_ids[: min(call.n_tokens, call.evaluated)]
            call.external = self.exclusive.begin(self.handle_beside(call), tokens, call.images)
            if call.images:  # stock's code takes an index for a position
                tokens, call.images = images.as_stock(tokens), {}
                call.n_tokens = call.evaluated = len(tokens)
                call.input_ids[: len(tokens)] = tokens
        else:
            self.exclusive.resume(call.external)

    def handle_beside(self, call: Call) -> Handle:
        """A handle that finds only exact state, even if the call's was shifted."""
        return Handle(call.options.namespace, call.options.store, call.began)

    def notice_foreign_tokens(self, call: Call) -> None:
        """Stock goes on from whatever is in sequence 0, so we do if other code has put it there."""
        if call.external is not None or not call.n_tokens:
            return
        is_by_hand = self.manager.guard is not None and not call.running
        if call.n_tokens > call.evaluated or (
            is_by_hand and self.exclusive.was_edited(call.handle, call.n_tokens)
        ):
            adopted = self.exclusive.adopt(call.handle, call.evaluated, call.n_tokens)
            (call.external, call.logits), call.evaluated = adopted, call.n_tokens

    def _is_worth_staying(self, call: Call, prompt: Tokens, shared: int) -> bool:
        """Loaded state saves a prefill, but nothing on top of it is cached. So stay on it only
        until as much has been decoded there as moving to the cache would cost."""
        if call.epoch != self.manager.epoch(call.options.namespace) or not call.options.reuse:
            return False
        found = upkeep.preview(
            self.manager, call.options.namespace, prompt, len(prompt) - 1, Prompt()
        )
        moving = shared - found.report.cached_tokens
        stays = self._decoded_uncached < moving
        self._decoded_uncached = self._decoded_uncached + len(prompt) - shared if stays else 0
        return stays

    def _request(self, call: Call, tokens: Tokens, *, is_prompt: bool, **fields: Any) -> Request:
        options = call.options
        request = Request(
            handle=call.handle,
            tokens=tokens,
            images=call.images,
            limit=len(tokens) - 1,
            cancel=options.cancel,
            **fields,
        )
        if not options.reuse:
            request.limit = request.n_computed
        if is_prompt:
            stable = 0 if call.unstable is None else len(tokens) - call.unstable
            request.prompt = Prompt(
                reuse=options.reuse,
                stable=stable,
                breakpoints=call.breakpoints,
                retains=options.retains,
            )
            if call.external is None:
                upkeep.prepare(self.loop)
        return request

    def _evaluate(self, call: Call, start: int, stop: int, *, announce: bool = True) -> None:
        is_prompt = announce and start == 0
        request = self._request(call, call.input_ids[:stop], is_prompt=is_prompt, n_computed=start)
        if self._logits_all:
            self._ask_for_rows(call, request)
        report = None
        if call.external is None:
            shows_progress = announce and (call.opens_generation or not call.running)
            self.loop.evaluate(request, call.options.on_progress if shows_progress else None)
            report = request.report(call.chat) if request.findings else None
        else:
            self.exclusive.evaluate(call.external, request)
            if call.opens_generation and call.origin is Origin.LOADED:
                report = _of_loaded_state(call, start, stop)
        if call.external is not None or call.handle.is_approximate():
            call.scores.epoch = None
        call.n_tokens = call.evaluated = stop
        call.logits, call.requires_eval = request.logits, False
        if report is not None:
            self._announce(call, report)

    def _announce(self, call: Call, report: Report) -> None:
        call.report = report
        self._watch.note(report)
        for witness in self.witnesses.copy():
            witness.on_report(report)
        if call.options.on_report is not None:
            call.options.on_report(report)

    def _watched(self, request: Request, call: Call) -> Callable[[Tokens, Logits], int]:
        pick, on_sample = request.sample, call.on_sample
        assert pick is not None

        def watched(tokens: Tokens, logits: Logits) -> int:
            for witness in () if call.images else self.witnesses.copy():
                witness.on_sample(tokens, logits, request.report(call.chat))
            token = pick(tokens, logits)
            if on_sample is not None:
                on_sample(token, logits)
            return token

        return watched

    def _ask(self, draft_model: DraftModel, tokens: Tokens) -> Guess:
        guess = Guess()
        for token in as_tokens(
            np.asarray(draft_model(images.as_stock(tokens).copy()), int), self.n_vocab
        ).tolist():
            guess.append(token, chance=1.0)
        return guess

    def _ask_for_rows(self, call: Call, request: Request) -> None:
        scores, start, stop = call.scores, request.n_computed, len(request.tokens)
        if start == 0 and scores.epoch != (epoch := self.manager.epoch(call.options.namespace)):
            scores.known[:], scores.epoch = False, epoch
        if scores.handed_out:
            scores.known[start:] = False
        scores.align(request.tokens, start)
        request.on_rows = scores.write
        if not call.opens_generation or call.echoes:
            request.limit = int(scores.missing(start, stop).min(initial=request.limit))


def _of_loaded_state(call: Call, reused: int, length: int) -> Report:
    report = Report(
        prompt_tokens=length,
        matched_tokens=reused,
        engine_tokens=reused,
        reason=Reason.EXTENDED,
        dropped_messages=call.chat.dropped,
    )
    return report._diagnosed_by(Diagnosis)


def _copy_tokens(source: Call, target: Call) -> None:
    target.input_ids[: source.n_tokens] = source.tokens
    target.n_tokens, target.evaluated = source.n_tokens, source.evaluated
    target.images = source.images
    target.logits, target.requires_eval = source.logits, source.requires_eval
