"""The drop-in `Llama`. Upstream's completion code runs unchanged; only `eval` is replaced."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar, cast

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LlamaState
from llama_cpp.llama_cpp import llama_vocab_is_eog

from llamaprefix.config import CacheConfig, ConfigLike, as_config
from llamaprefix.dropin import states
from llamaprefix.dropin.attributes import Loaded
from llamaprefix.dropin.context import NeedsContext, RequestSampler
from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.loading import Loader
from llamaprefix.dropin.prompts import Rendered, Renderer
from llamaprefix.dropin.request import Bequest, Request
from llamaprefix.dropin.tokenizer import LONG_BYTES, CheckedTokenizer
from llamaprefix.dropin.views import Views
from llamaprefix.engine import settings
from llamaprefix.engine.sampling import Chain
from llamaprefix.engine.validation import as_tokens, check_bias
from llamaprefix.errors import EmptyPromptError, PromptError
from llamaprefix.insight.places import Chat
from llamaprefix.runtime.cache import PrefixCache
from llamaprefix.runtime.options import Options

F = TypeVar("F", bound=Callable[..., Any])

_CHAT = inspect.signature(StockLlama.create_chat_completion)
_GENERATE = inspect.signature(StockLlama.generate)
_STOCK_N_CTX = inspect.signature(StockLlama.__init__).parameters["n_ctx"].default
_STOCK_TOP_K = inspect.signature(StockLlama._init_sampler).parameters["top_k"].default
_TOO_LONG = " exceed context window of "
_SHAPES_PROMPT = ("functions", "function_call", "tools", "tool_choice")


def _replaces(stock: F) -> Callable[[Callable[..., Any]], F]:
    """The method keeps stock's signature and docs, and *is* stock's while the cache is off."""

    def decorate(ours: Callable[..., Any]) -> F:
        @functools.wraps(stock)
        def method(self: Llama, *args: Any, **kwargs: Any) -> Any:
            return (ours if self._prefix_loaded.backend else stock)(self, *args, **kwargs)

        return cast(F, method)

    return decorate


class Llama(Views):
    """A `llama_cpp.Llama` that keeps every conversation warm, and that threads may share.

    It takes stock's arguments, and `prefix_cache`: a `CacheConfig`, a dict of its fields, or
    `False` for stock behaviour.
    """

    _prefix_default_config: CacheConfig | None = CacheConfig()

    def __init__(
        self, model_path: str | os.PathLike[str], *, prefix_cache: ConfigLike = None, **kwargs: Any
    ) -> None:
        self._prefix_loaded = loaded = Loaded()
        self._prefix_frames = Frames(loaded.lifetime, Request(Options()))
        self._prefix_config = config = (
            self._prefix_default_config if prefix_cache is None else as_config(prefix_cache)
        )
        if config is None or kwargs.get("vocab_only"):
            super().__init__(os.fspath(model_path), **kwargs)
            return

        loader = Loader(os.fspath(model_path), config, kwargs)
        n_ctx = kwargs.get("n_ctx", _STOCK_N_CTX)
        self._prefix_tune = functools.partial(settings.share_one_pool, n_ctx=n_ctx, config=config)
        super().__init__(os.fspath(model_path), **loader.arguments)
        self.context_params.n_ctx = n_ctx or self._model.n_ctx_train()

        tokenizer = CheckedTokenizer(self, loaded.lifetime)
        backend = loader.make_backend(self, tokenizer)
        if backend is not None:
            self._n_ctx = backend.n_ctx
            self._prefix_frames.latest = backend.new_request(
                Options(), self._prefix_frames.latest, inherit=False
            )
            loaded.backend = self._prefix_frames.backend = backend
            tokenizer.prepare()
            self.tokenizer_ = kwargs.get("tokenizer") or tokenizer

    @property
    def prefix_cache(self) -> PrefixCache | Any:
        """The cache, in this object's namespace. None if the model runs as stock."""
        backend = self._prefix_loaded.backend
        if backend is None:
            return None
        options = self._prefix_frames.latest.options
        return PrefixCache(backend.scheduler, backend.config, options, Renderer(self))

    def _latest_usage(self) -> dict[str, Any]:
        """What stock would report for the completion that just ended, had it not been a stream."""
        request = self._prefix_frames.latest
        assert request.report is not None
        prompt = request.report.prompt_tokens
        total = request.n_tokens + (not llama_vocab_is_eog(self._model.vocab, request.sampled))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": total - prompt,
            "total_tokens": total,
            "prompt_tokens_details": {"cached_tokens": request.report.cached_tokens},
        }

    @_replaces(StockLlama.create_chat_completion)
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        frames = self._prefix_frames
        if frames.within(Phase.HANDLER, Phase.RENDER):  # one handler is calling another
            return super().create_chat_completion(*args, **kwargs)
        call = _CHAT.bind(self, *args, **kwargs)
        renderer = Renderer(self)
        shaping = {name: call.arguments.get(name) for name in _SHAPES_PROMPT}
        given = tuple(call.arguments["messages"])
        messages, dropped = renderer.fit(list(given), shaping, call.arguments.get("max_tokens"))
        call.arguments["messages"] = messages
        needs_checkpoints = frames.backend.memory.needs_checkpoints
        stable = renderer.stable_length(messages, shaping) if needs_checkpoints else 0

        request = frames.begin()
        request.stable = stable
        request.chat = Chat(given, shaping["tools"] or shaping["functions"], dropped)
        try:
            with frames.enter(request, Phase.HANDLER):
                reply = StockLlama.create_chat_completion(*call.args, **call.kwargs)
        except BaseException:
            frames.unwind(request)
            frames.end(request)
            raise
        if isinstance(reply, Iterator):
            return frames.drive(reply, request, Phase.HANDLER, owner=True)
        frames.end(request)
        return _with_cached_tokens(reply, request)

    @_replaces(StockLlama._create_completion)
    def _create_completion(self, prompt: str | list[int], **kwargs: Any) -> Iterator[Any]:
        frames = self._prefix_frames
        if frames.within(Phase.RENDER):
            raise Rendered(prompt)
        check_bias(kwargs.get("logit_bias") or (), self._n_vocab)
        chat = frames.within(Phase.HANDLER)
        request = chat or frames.begin()
        request.seed = request.report = None
        request.echoes = bool(kwargs.get("echo")) and kwargs.get("logprobs") is not None
        chunks = super()._create_completion(prompt, **kwargs)
        try:
            for chunk in frames.drive(chunks, request, Phase.COMPLETION, owner=chat is None):
                yield _with_cached_tokens(chunk, request)
        except ValueError as error:
            size, found, _ = str(error).partition(_TOO_LONG)  # stock names the size of the pool
            if found:
                raise PromptError(f"{size}{found}{self._n_ctx}") from None
            raise

    @_replaces(StockLlama.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None, None]:
        frames, backend = self._prefix_frames, self._prefix_frames.backend
        if frames.within(Phase.RENDER):
            raise NeedsContext
        call = _GENERATE.bind(self, *args, **kwargs)
        reset = call.arguments.get("reset", True)
        prompt = as_tokens(list(call.arguments["tokens"]), backend.n_vocab)
        outer = frames.within(Phase.HANDLER, Phase.COMPLETION)
        if not len(prompt) and (reset or not self.n_tokens):
            raise EmptyPromptError("the prompt is empty, and there is no token to go on from")

        request = outer or (frames.begin() if reset else frames.to_change())
        request.running = request.opens_generation = True
        if outer is None:
            request.seed, request.echoes = None, False
        call.arguments["tokens"] = prompt.tolist()
        if (criteria := call.arguments.get("stopping_criteria")) is not None:
            # Stock hands them another row, which is filled or not depending on what was reused.
            call.arguments["stopping_criteria"] = lambda ids, _: criteria(
                ids, backend.logits(request, len(ids) - request.n_tokens - 1)
            )
        tokens = StockLlama.generate(*call.args, **call.kwargs)
        with closing(frames.drive(tokens, request, Phase.GENERATE, owner=outer is None)) as driven:
            if reset:
                backend.open_generation(request, prompt)
            yield from driven

    @_replaces(StockLlama.reset)
    def reset(self) -> None:
        frames = self._prefix_frames
        frame = frames.local.frame
        with self._prefix_loaded.lifetime:
            request = frame.request if frame else frames.begin(running=False)
            if frames.within(Phase.GENERATE) and request.guest and request.bequest is Bequest.NONE:
                request.n_tokens = 0  # its prompt has images, and must stay out of the cache
            else:
                frames.backend.reset(request)

    @_replaces(StockLlama.eval)
    def eval(self, tokens: Sequence[int]) -> None:
        frames = self._prefix_frames
        if frames.within(Phase.RENDER):
            raise NeedsContext
        by_hand = frames.local.frame is None
        request = frames.to_change()
        with frames.enter(request, Phase.CALL):
            frames.backend.eval(request, tokens)
        if by_hand and request.guest is not None and request.bequest is Bequest.NONE:
            request.bequest = Bequest.BY_HAND

    @_replaces(StockLlama.sample)
    def sample(self, *args: Any, **kwargs: Any) -> int:
        frames = self._prefix_frames
        if frames.within(Phase.GENERATE):
            return cast(int, super().sample(*args, **kwargs))
        with frames.enter(frames.to_change(), Phase.CALL) as frame:
            if frame.request.n_tokens <= 0:
                raise EmptyPromptError("there is nothing to sample from: call eval first")
            sampler = frame.request.sampler
            try:
                return cast(int, super().sample(*args, **kwargs))
            finally:
                frame.request.sampler = sampler  # stock would keep a temporary one that raised

    @_replaces(StockLlama._init_sampler)
    def _init_sampler(self, *, logits_processor: Any = None, **kwargs: Any) -> RequestSampler:
        stock = super()._init_sampler(**kwargs)
        top_k, has_grammar = kwargs.get("top_k", _STOCK_TOP_K), kwargs.get("grammar") is not None
        chain = Chain(stock, self._n_vocab, top_k=top_k, has_grammar=has_grammar)
        return RequestSampler(stock, chain, logits_processor or ())

    @_replaces(StockLlama.embed)
    def embed(self, input: str | list[str], *args: Any, **kwargs: Any) -> Any:
        if not self.context_params.embeddings:
            return super().embed(input, *args, **kwargs)  # raises
        texts = [input] if isinstance(input, str) else input
        if "" in texts and not self.tokenize(b""):
            raise EmptyPromptError("an empty text has no token to embed")
        frames = self._prefix_frames
        request = frames.begin()
        try:
            with frames.enter(request, Phase.HANDLER):
                frames.backend.reset(request)
                self._ctx.borrow()
                return super().embed(input, *args, **kwargs)
        finally:
            frames.end(request)

    @_replaces(StockLlama.save_state)
    def save_state(self) -> LlamaState:
        return states.save(self)

    @_replaces(StockLlama.load_state)
    def load_state(self, state: LlamaState) -> None:
        states.load(self, state)

    @_replaces(StockLlama.tokenize)
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        tokenizer = self.tokenizer_
        is_long = type(text) is bytes and len(text) >= LONG_BYTES
        if not (special and is_long and type(tokenizer) is CheckedTokenizer):
            return super().tokenize(text, add_bos, special)
        options = self._prefix_frames.latest.options
        return tokenizer.tokenize_long(text, add_bos, options.namespace if options.store else None)

    @_replaces(StockLlama.tokenizer)
    def tokenizer(self) -> CheckedTokenizer:
        return CheckedTokenizer(self, self._prefix_loaded.lifetime)


def _with_cached_tokens(reply: Any, request: Request) -> Any:
    if isinstance(reply, dict) and isinstance(usage := reply.get("usage"), dict):
        cached = request.report.cached_tokens if request.report else 0
        cached = min(cached, usage.get("prompt_tokens", cached))
        usage.setdefault("prompt_tokens_details", {"cached_tokens": cached})
    return reply
