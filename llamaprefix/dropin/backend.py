"""Stock's `reset`, `eval` and generation, done for one call through the engine loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from llamaprefix.cache.exclusive import ExclusiveAccess
from llamaprefix.cache.reporting import Prompt
from llamaprefix.cache.verification import verify_weights
from llamaprefix.core import images
from llamaprefix.core.branch import Handle, next_moment
from llamaprefix.core.ngrams import Guess
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.diagnosis import Diagnosis
from llamaprefix.dropin.call import Call, Origin, Scores
from llamaprefix.engine.projector import Images
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import Cancelled, ContextOverflow, StateError
from llamaprefix.model.model import Model, Sampling
from llamaprefix.model.options import Options
from llamaprefix.report import Reason, Report, with_diagnosis
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.request import Params, Request, Status

DraftModel = Callable[[Tokens], Any]


class Backend:
    """Turns what a `Call` asks for into requests, and their results back into stock's attributes.

    There is one for each `Model`, shared with every `with_cache` of its `Llama`. Any thread may
    call it, for a call that the thread is advancing.
    """

    def __init__(self, model: Model, *, logits_all: bool) -> None:
        self.model = model
        self.loop = model.loop
        self.manager = model.manager
        self.memory = model.manager.memory
        self.n_ctx = model.n_ctx
        self.n_vocab = model.vocabulary.size
        self.exclusive = ExclusiveAccess(model.manager)
        self._logits_all = logits_all
        self._decoded_uncached = 0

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
        self,
        call: Call,
        tokens: Tokens,
        sampling: Sampling,
        draft_model: DraftModel | None,
        *,
        streams: bool,
    ) -> Generator[str, None, None]:
        """Have the loop generate a reply, and yield its chunks."""
        self.reset(call)
        call.scores.known[:] = False
        on_progress = call.options.on_progress
        if not self.manager.state.pool.rollback:
            draft_model = None
        request = self.model.request(
            call.handle,
            tokens,
            call.images,
            _prompt_of(call, len(tokens)),
            sampling,
            call.chat,
            streams=streams,
            runs_ahead=call.options.runs_ahead,
            on_progress=on_progress,
            cancel=call.options.cancel,
            drafts_in_caller=draft_model is not None,
        )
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
        call.logits = request.logits
        call.n_drafted, call.n_accepted = request.n_drafted, request.n_accepted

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
            handle = self.handle_beside(call)
            params = Params(images=call.images, on_rows=call.scores.write)
            try:
                self.loop.evaluate(Request(handle, tokens, int(missing[0]), params))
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
            with self.manager.lock.mutex:
                self.isolate(handle := self.handle_beside(call), tokens, call.images)
                call.external = self.exclusive.begin()
            self.loop.release(handle)
            if call.images:  # stock's code takes an index for a position
                tokens, call.images = images.as_stock(tokens), {}
                call.n_tokens = call.evaluated = len(tokens)
                call.input_ids[: len(tokens)] = tokens
        else:
            self.exclusive.resume(call.external)

    def isolate(self, handle: Handle, tokens: Tokens, images: Images | None = None) -> None:
        """Make the engine look as stock's would after evaluating `tokens`."""
        request = upkeep.warm_up(handle, tokens, images)
        with self.manager.lock.mutex:
            self.exclusive.isolate(
                upkeep.make_resident(self.loop, request) if len(tokens) else None
            )

    def show(self, call: Call, length: int) -> bool:
        """As `ExclusiveAccess.show`, for the call's own tokens."""
        return self.exclusive.show(call.handle, length, lambda: self.loop.has_others(call.handle))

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

    def _request(self, call: Call, start: int, stop: int, *, announce: bool) -> Request:
        """For the tokens of [start, stop). A generation with hooks keeps one for all its reply."""
        paused, call.paused = call.paused, None
        goes_on = paused and paused.handle is call.handle and paused.n_computed == start
        if paused and goes_on and stop == start + 1:
            paused.append(call.input_ids.item(start))
            paused.limit = start
            return paused
        shows_progress = announce and (call.opens_generation or not call.running)
        params = Params(
            images=call.images,
            prompt=_prompt_of(call, stop) if announce and start == 0 else None,
            on_progress=call.options.on_progress if shows_progress else None,
            on_rows=call.scores.write if self._logits_all else None,
            cancel=call.options.cancel,
        )
        limit = stop - 1 if call.options.reuse else start
        return Request(call.handle, call.input_ids[:stop], limit, params, start, self.n_ctx - stop)

    def _evaluate(self, call: Call, start: int, stop: int, *, announce: bool = True) -> None:
        request = self._request(call, start, stop, announce=announce)
        if request.params.prompt and call.external is None:
            upkeep.prepare(self.loop)
        if self._logits_all:
            self._ask_for_rows(call, request)

        report = None
        if call.external is None:
            self.loop.evaluate(request)
            report = request.report(call.chat) if request.findings else None
            params = request.params
            if call.running and not (params.prompt or params.on_progress):
                call.paused = request
        else:
            if request.is_cancelled:
                raise Cancelled
            request.logits = self.exclusive.evaluate(
                call.external, request.tokens, start, request.params.on_rows
            )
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
        self.model.announce(report)
        if call.options.on_report is not None:
            call.options.on_report(report)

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
        if not call.opens_generation or call.echoes:
            request.limit = int(scores.missing(start, stop).min(initial=request.limit))


def _prompt_of(call: Call, length: int) -> Prompt:
    stable = 0 if call.unstable is None else length - call.unstable
    return Prompt(reuse=call.options.reuse, stable=stable)


def _of_loaded_state(call: Call, reused: int, length: int) -> Report:
    report = Report(
        prompt_tokens=length,
        matched_tokens=reused,
        engine_tokens=reused,
        reason=Reason.EXTENDED,
        dropped_messages=call.chat.dropped,
    )
    return with_diagnosis(report, Diagnosis)


def _copy_tokens(source: Call, target: Call) -> None:
    target.input_ids[: source.n_tokens] = source.tokens
    target.n_tokens, target.evaluated = source.n_tokens, source.evaluated
    target.images = source.images
    target.logits, target.requires_eval = source.logits, source.requires_eval
