"""Stock `Llama` with its state moved out of the instance and into calls."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.chat.renderer import Formatter, Renderer
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.call import Scores
from llamaprefix.dropin.context import CallContext
from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.rendering import HandlerFormatter, PrompterHandler
from llamaprefix.dropin.uncached import OneAtATime
from llamaprefix.dropin.vision import VisionHandler, is_upstreams
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.upstream import LlamaContext, LlamaModel
from llamaprefix.errors import ClosedError
from llamaprefix.model.loading import LoadingLlama

T = TypeVar("T")


@dataclass
class Loaded:
    """What an instance shares with every `with_cache` of it."""

    lifetime: Lifetime = field(default_factory=Lifetime)
    seed: int = 0
    keeps_every_row: bool = False  # `logits_all` was asked for, not implied by a draft model
    weights: LlamaModel | None = None
    backend: Backend | None = None  # None while loading, and with the cache off
    uncached: OneAtATime | None = None  # set if the cache was wanted, but can't serve this model


def _of_call(name: str) -> Any:
    def read(llm: CallAttributes) -> Any:
        return getattr(llm._prefix_frames.current(), name)

    def write(llm: CallAttributes, value: Any) -> None:
        setattr(llm._prefix_frames.to_change(), name, value)

    return property(read, write)


class CallAttributes(LoadingLlama):
    """Each attribute that stock's code changes is a property of the call that is being advanced."""

    _prefix_loaded: Loaded
    _prefix_frames: Frames

    input_ids = _of_call("input_ids")
    n_tokens = _of_call("n_tokens")
    _sampler = _of_call("sampler")
    _requires_eval = _of_call("requires_eval")

    def _renderer(self) -> Renderer:
        """Only for a model that has the cache."""
        frames, backend = self._prefix_frames, self._prefix_frames.backend

        def in_a_frame(work: Callable[[], T]) -> T:
            trial = backend.new_call(frames.latest.options, frames.latest, inherit=False)
            return frames.run(trial, Phase.RENDER, work)

        formatter: Formatter = HandlerFormatter(self, backend.model.vocabulary, in_a_frame)
        if isinstance(handler := self._chat_handler, PrompterHandler):
            formatter = handler.prompter(self, formatter.vocabulary, formatter.tokenize)
        return backend.model.renderer(formatter)

    @property
    def scores(self) -> Logits:
        call = self._prefix_frames.current()
        if self._prefix_loaded.backend is not None:
            self._prefix_loaded.backend.fill_scores(call, 0, call.n_tokens)
        call.scores.handed_out = True
        return call.scores.array

    @scores.setter
    def scores(self, array: Logits) -> None:
        self._prefix_frames.to_change().scores = Scores(array.shape, array)

    @property
    def _scores(self) -> Logits:
        """Upstream's completion code reads only rows that it asked for, so it needs no filling."""
        call = self._prefix_frames.within(Phase.COMPLETION, Phase.GENERATE)
        rows = (call.scores.array if call else self.scores)[: self.n_tokens]
        is_echoing = call and call.echoes and self._prefix_frames.within(Phase.COMPLETION)
        if is_echoing and self.input_ids[0] != self.token_bos():
            # It pairs row n with token n, which is right only once it has dropped a BOS.
            return np.concatenate([rows[:1], rows])
        return rows

    @property
    def _seed(self) -> int:
        call = self._prefix_frames.within(Phase.COMPLETION, Phase.GENERATE)
        return self._prefix_loaded.seed if call is None or call.seed is None else call.seed

    @_seed.setter
    def _seed(self, seed: int) -> None:
        self._prefix_loaded.seed = seed
        if (call := self._prefix_frames.within(Phase.COMPLETION)) is not None:
            call.seed = seed

    @property
    def cache(self) -> Any:
        """Stock's own cache, which `set_cache` sets. It would know nothing of namespaces."""
        return self._stock_cache

    @cache.setter
    def cache(self, cache: Any) -> None:
        if cache is None or self._prefix_loaded.backend is None:
            self._stock_cache = cache
        else:
            message = "set_cache does nothing: llamaprefix.Llama has its own cache (prefix_cache=)"
            warnings.warn(message, stacklevel=3)

    @property
    def draft_model(self) -> Any:
        """Upstream's `generate` can't take a draft out of a recurrent state, so it gets none."""
        backend = self._prefix_loaded.backend
        if (
            backend is not None
            and not backend.memory.rewinds
            and self._prefix_frames.within(Phase.GENERATE)
        ):
            return None
        return self._draft_model

    @draft_model.setter
    def draft_model(self, model: Any) -> None:
        self._draft_model = model

    @property
    def chat_handler(self) -> Any:
        """While a chat runs, one of upstream's vision handlers is made to go through the cache."""
        handler, backend = self._chat_handler, self._prefix_loaded.backend
        is_running = backend and self._prefix_frames.within(Phase.HANDLER, Phase.RENDER)
        if backend and is_running and is_upstreams(handler):
            is_plain = self.tokenizer_ is backend.model.vocabulary and not self._logits_all
            return VisionHandler(handler, self._prefix_loaded.lifetime) if is_plain else handler
        return handler

    @chat_handler.setter
    def chat_handler(self, handler: Any) -> None:
        self._chat_handler = handler

    @property
    def _model(self) -> LlamaModel:
        if self._prefix_loaded.weights is None or self._prefix_loaded.lifetime.freed:
            raise ClosedError
        return self._prefix_loaded.weights

    @_model.setter
    def _model(self, model: LlamaModel) -> None:
        self._prefix_loaded.weights = model

    @property
    def ctx(self) -> Any:
        context = self._ctx
        is_cached = isinstance(context, CallContext)
        return context.pointer("ctx", sys._getframe(1)) if is_cached else context.ctx

    @property
    def _ctx(self) -> Any:
        loaded = self._prefix_loaded
        if loaded.lifetime.freed:
            raise ClosedError
        context = self._prefix_context
        return CallContext(context, self._prefix_frames) if loaded.backend else context

    @_ctx.setter
    def _ctx(self, context: LlamaContext) -> None:
        self._settle(context)


def raw_context(llm: StockLlama) -> Any:
    """`llm.ctx` with no guard: for measuring, or for code that has exclusive access."""
    return (llm._prefix_context if isinstance(llm, LoadingLlama) else llm._ctx).ctx
