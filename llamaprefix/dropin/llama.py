"""The drop-in `Llama`. Upstream's completion code runs unchanged; only `eval` is replaced."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LlamaState

from llamaprefix.config import CacheConfig, ConfigLike, as_config
from llamaprefix.dropin import states
from llamaprefix.dropin.attributes import Loaded, RequestAttributes
from llamaprefix.dropin.context import NeedsContext, RequestSampler
from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.loading import make_backend
from llamaprefix.dropin.prompts import Rendered, Renderer
from llamaprefix.dropin.request import Bequest, Request
from llamaprefix.engine import determinism, settings
from llamaprefix.engine.sampling import Chain
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import EmptyPromptError, PromptError
from llamaprefix.report import Report
from llamaprefix.runtime.cache import PrefixCache
from llamaprefix.runtime.options import Options

F = TypeVar("F", bound=Callable[..., Any])

_INHERIT: Any = object()
_CHAT = inspect.signature(StockLlama.create_chat_completion)
_GENERATE = inspect.signature(StockLlama.generate)
_STOCK_N_CTX = inspect.signature(StockLlama.__init__).parameters["n_ctx"].default
_TOO_LONG = " exceed context window of "
_SHAPES_PROMPT = ("functions", "function_call", "tools", "tool_choice")


def _replaces(stock: F) -> Callable[[Callable[..., Any]], F]:
    """The method keeps stock's signature and docs, and *is* stock's while the cache is off."""

    def decorate(ours: Callable[..., Any]) -> F:
        @functools.wraps(stock)
        def method(self: Llama, *args: Any, **kwargs: Any) -> Any:
            return (ours if self._loaded.backend else stock)(self, *args, **kwargs)

        return cast(F, method)

    return decorate


class Llama(RequestAttributes):
    """A `llama_cpp.Llama` that keeps every conversation warm, and that threads may share.

    It takes stock's arguments, and `prefix_cache`: a `CacheConfig`, a dict of its fields, or
    `False` for stock behaviour.
    """

    _default_config: CacheConfig | None = CacheConfig()
    _owner: Llama | None = None  # the instance that this one is a `with_cache` of

    def __init__(
        self, model_path: str | os.PathLike[str], *, prefix_cache: ConfigLike = None, **kwargs: Any
    ) -> None:
        self._loaded = loaded = Loaded()
        self._frames = Frames(loaded.lifetime, Request(Options()))
        self._config = config = (
            self._default_config if prefix_cache is None else as_config(prefix_cache)
        )
        if config is None or kwargs.get("vocab_only"):
            super().__init__(os.fspath(model_path), **kwargs)
            return

        settings.check_sizes(kwargs)
        if config.deterministic:
            kwargs |= determinism.arguments(kwargs)
        n_ctx = kwargs.get("n_ctx", _STOCK_N_CTX)
        self._tune = functools.partial(settings.share_one_pool, n_ctx=n_ctx, config=config)
        super().__init__(os.fspath(model_path), **kwargs)
        self.context_params.n_ctx = n_ctx or self._model.n_ctx_train()

        backend = make_backend(loaded, self.context_params, config, logits_all=self._logits_all)
        if backend is not None:
            self._n_ctx = backend.n_ctx
            self._frames.latest = backend.new_request(Options(), self._frames.latest, inherit=False)
            loaded.backend = self._frames.backend = backend

    @property
    def prefix_cache(self) -> PrefixCache | Any:
        """The cache, in this object's namespace. None if the model runs as stock."""
        backend = self._loaded.backend
        if backend is None:
            return None
        options = self._frames.latest.options
        return PrefixCache(backend.scheduler, backend.config, options, Renderer(self))

    def with_cache(
        self,
        *,
        namespace: str = _INHERIT,
        reuse: bool = _INHERIT,
        store: bool = _INHERIT,
        on_report: Callable[[Report], object] | None = _INHERIT,
        on_progress: Callable[[int, int], object] | None = _INHERIT,
    ) -> Self:
        """A cheap `Llama` on the same model and cache. What is left out is inherited."""
        given: dict[str, Any] = {
            "namespace": namespace,
            "reuse": reuse,
            "store": store,
            "on_report": on_report,
            "on_progress": on_progress,
        }
        changes = {name: value for name, value in given.items() if value is not _INHERIT}
        latest, backend = self._frames.latest, self._loaded.backend
        options = replace(latest.options, is_root=False, **changes)
        with self._loaded.lifetime:
            other = object.__new__(type(self))
            vars(other).update(vars(self), _owner=self._owner or self)
            if backend is not None:
                request = backend.new_request(options, latest, inherit=False)
                other._frames = Frames(self._loaded.lifetime, request)
                other._frames.backend = backend
        return other

    @_replaces(StockLlama.create_chat_completion)
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        frames = self._frames
        if frames.within(Phase.HANDLER, Phase.RENDER):  # one handler is calling another
            return super().create_chat_completion(*args, **kwargs)
        call = _CHAT.bind(self, *args, **kwargs)
        renderer = Renderer(self)
        shaping = {name: call.arguments.get(name) for name in _SHAPES_PROMPT}
        messages, dropped = renderer.fit(
            call.arguments["messages"], shaping, call.arguments.get("max_tokens")
        )
        call.arguments["messages"] = messages
        needs_checkpoints = frames.backend.memory.needs_checkpoints
        stable = renderer.stable_length(messages, shaping) if needs_checkpoints else 0

        request = frames.begin()
        request.stable, request.dropped_messages = stable, dropped
        try:
            with frames.enter(request, Phase.HANDLER):
                reply = StockLlama.create_chat_completion(*call.args, **call.kwargs)
        except BaseException:
            frames.end(request)
            raise
        if isinstance(reply, Iterator):
            stream = frames.drive(reply, request, Phase.HANDLER, owner=True)
            weakref.finalize(stream, frames.end, request)  # in case it is never started
            return stream
        frames.end(request)
        return _with_cached_tokens(reply, request)

    @_replaces(StockLlama._create_completion)
    def _create_completion(self, prompt: str | list[int], **kwargs: Any) -> Iterator[Any]:
        frames = self._frames
        if frames.within(Phase.RENDER):
            raise Rendered(prompt)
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
        frames, backend = self._frames, self._frames.backend
        if frames.within(Phase.RENDER):
            raise NeedsContext
        call = _GENERATE.bind(self, *args, **kwargs)
        reset = call.arguments.get("reset", True)
        prompt = as_tokens(list(call.arguments["tokens"]), backend.n_vocab)
        outer = frames.within(Phase.HANDLER, Phase.COMPLETION)
        if not len(prompt) and (reset or not self.n_tokens):
            raise EmptyPromptError("the prompt is empty, and there is no token to go on from")

        request = outer or (frames.begin(running=False) if reset else frames.to_change())
        if reset:
            backend.open_generation(request, prompt)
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
        yield from frames.drive(tokens, request, Phase.GENERATE, owner=outer is None)

    @_replaces(StockLlama.reset)
    def reset(self) -> None:
        frames = self._frames
        frame = frames.local.frame
        with self._loaded.lifetime:
            request = frame.request if frame else frames.begin(running=False)
            if frames.within(Phase.GENERATE) and request.guest and request.bequest is Bequest.NONE:
                request.n_tokens = 0  # its prompt has images, and must stay out of the cache
            else:
                frames.backend.reset(request)

    @_replaces(StockLlama.eval)
    def eval(self, tokens: Sequence[int]) -> None:
        frames = self._frames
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
        frames = self._frames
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
        chain = Chain(stock, self._n_vocab, has_grammar=kwargs.get("grammar") is not None)
        return RequestSampler(stock, chain, logits_processor or ())

    @_replaces(StockLlama.embed)
    def embed(self, input: str | list[str], *args: Any, **kwargs: Any) -> Any:
        if not self.context_params.embeddings:
            return super().embed(input, *args, **kwargs)  # raises
        texts = [input] if isinstance(input, str) else input
        if "" in texts and not self.tokenize(b""):
            raise EmptyPromptError("an empty text has no token to embed")
        frames = self._frames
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

    @_replaces(StockLlama.set_cache)
    def set_cache(self, cache: object) -> None:
        if cache is not None:
            message = "set_cache does nothing: llamaprefix.Llama has its own cache (prefix_cache=)"
            warnings.warn(message, stacklevel=3)

    @_replaces(StockLlama.tokenize)
    def tokenize(self, *args: Any, **kwargs: Any) -> list[int]:
        with self._loaded.lifetime:
            return super().tokenize(*args, **kwargs)

    @_replaces(StockLlama.detokenize)
    def detokenize(self, tokens: list[int], *args: Any, **kwargs: Any) -> bytes:
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self._n_vocab:
            as_tokens(tokens, self._n_vocab)  # raises
        with self._loaded.lifetime:
            return super().detokenize(tokens, *args, **kwargs)

    def close(self) -> None:
        """Free the model, once running calls have stopped. On a `with_cache`, free nothing."""
        if not hasattr(self, "_stack"):  # the constructor refused its arguments
            return
        backend = self._loaded.backend
        if self._owner is None:
            if backend is not None:
                backend.guard.close()
            self._loaded.lifetime.close(self._stack.close)
        elif backend is not None and not self._frames.latest.running:
            self._frames.end(self._frames.latest)

    def __getstate__(self) -> dict[str, Any]:
        options = self._frames.latest.options
        return {
            **super().__getstate__(),  # type: ignore[no-untyped-call]
            "prefix_cache": self._config or False,
            "with_cache": {
                name: getattr(options, name) for name in ("namespace", "reuse", "store")
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options(**state.pop("with_cache"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (backend := self._loaded.backend) is not None:
            self._frames.latest = backend.new_request(options, self._frames.latest, inherit=True)


def _with_cached_tokens(reply: Any, request: Request) -> Any:
    if isinstance(reply, dict) and isinstance(usage := reply.get("usage"), dict):
        cached = request.report.cached_tokens if request.report else 0
        cached = min(cached, usage.get("prompt_tokens", cached))
        usage.setdefault("prompt_tokens_details", {"cached_tokens": cached})
    return reply
