"""The drop-in `Llama`. It sends completions and `eval` to the engine loop."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar, cast

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LlamaState

from llamaprefix.chat.render.trimming import Messages
from llamaprefix.chat.renderer import Arguments, Renderer
from llamaprefix.config import CacheConfig, ConfigLike, as_config
from llamaprefix.core import images
from llamaprefix.core.branch import next_moment
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.dropin import states
from llamaprefix.dropin.attributes import Loaded
from llamaprefix.dropin.backend import Backend
from llamaprefix.dropin.call import Call, Origin
from llamaprefix.dropin.completion import Completion, with_details
from llamaprefix.dropin.context import CallSampler
from llamaprefix.dropin.frames import Frames, Phase
from llamaprefix.dropin.rendering import NeedsContext, Rendered
from llamaprefix.dropin.uncached import OneAtATime
from llamaprefix.dropin.views import Views
from llamaprefix.engine.projector import images_of
from llamaprefix.engine.sampling import Sampler
from llamaprefix.engine.validation import as_tokens
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import EmptyPromptError
from llamaprefix.insight.places import Chat
from llamaprefix.model.loading import Loader
from llamaprefix.model.model import Model
from llamaprefix.model.options import Options
from llamaprefix.model.prefix_cache import PrefixCache

F = TypeVar("F", bound=Callable[..., Any])

_CHAT = inspect.signature(StockLlama.create_chat_completion)
_GENERATE = inspect.signature(StockLlama.generate)
_GENERATES = ("generate", "eval", "sample", "reset", "_init_sampler")
_NEEDS_NO_CONTEXT = ("tokenize", "tokenizer", "_init_sampler")
_SHAPES_PROMPT = ("functions", "function_call", "tools", "tool_choice")


def _replaces(stock: F) -> Callable[[Callable[..., Any]], F]:
    """The method keeps stock's signature and docs, and *is* stock's while the cache is off."""

    def decorate(ours: Callable[..., Any]) -> F:
        name = stock.__name__

        @functools.wraps(stock)
        def method(self: Llama, *args: Any, **kwargs: Any) -> Any:
            loaded = self._prefix_loaded
            if loaded.backend is not None:
                return ours(self, *args, **kwargs)
            if loaded.uncached is None or name in _NEEDS_NO_CONTEXT:
                return stock(self, *args, **kwargs)
            is_template = name == "create_chat_completion" and self.chat_handler is None
            return loaded.uncached.call(
                functools.partial(stock, self, *args, **kwargs),
                is_lazy=is_template or name == "_create_completion",
                is_endless=name == "generate",
            )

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
        self._prefix_frames = Frames(loaded.lifetime, Call(Options()))
        self._prefix_config = config = (
            self._prefix_default_config if prefix_cache is None else as_config(prefix_cache)
        )
        if config is None or kwargs.get("vocab_only"):
            super().__init__(os.fspath(model_path), **kwargs)
            if config is not None:
                self.tokenizer_ = kwargs.get("tokenizer") or Vocabulary(self, loaded.lifetime)
            return

        loaded.keeps_every_row = bool(kwargs.get("logits_all"))
        loader = Loader(os.fspath(model_path), config, kwargs)
        loader.construct(self)
        vocabulary = Vocabulary(self, loaded.lifetime)
        if (model := loader.model(self, vocabulary, self._stack.close)) is None:
            loaded.uncached = OneAtATime(loaded.lifetime)
        else:
            backend, frames = Backend(model, logits_all=self._logits_all), self._prefix_frames
            self._n_ctx = model.n_ctx
            frames.latest = backend.new_call(Options(), frames.latest, inherit=False)
            loaded.backend = frames.backend = backend
        self.tokenizer_ = kwargs.get("tokenizer") or vocabulary

    @property
    def prefix_cache(self) -> PrefixCache | Any:
        """The cache, in this object's namespace. None if the model runs as stock."""
        backend = self._prefix_loaded.backend
        if backend is None:
            return None
        options = self._prefix_frames.latest.options
        return PrefixCache(backend.model, options, self._renderer)

    def _look_ahead(
        self, call: Call, messages: Messages, shaping: Arguments, max_tokens: int | None
    ) -> None:
        """Have the next turn of a chat, whose `messages` end with the reply, decoded while idle."""
        lookahead, options = self._prefix_frames.backend.model.lookahead, call.options
        if lookahead is None or call.external is not None:
            return
        owner = weakref.ref(self._prefix_owner or self)
        namespace, handler = options.namespace, self.chat_handler

        def next_turns() -> tuple[Tokens | None, Tokens | None]:
            if (llm := owner()) is None:
                return None, None
            view = llm._derive(namespace=namespace, store=False)
            view.chat_handler = handler
            return view._renderer().next_turns(messages, shaping, max_tokens)

        lookahead.offer(call.handle, options, next_turns)

    @_replaces(StockLlama.create_chat_completion)
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        frames = self._prefix_frames
        if frames.within(Phase.HANDLER, Phase.RENDER):  # one handler is calling another
            return super().create_chat_completion(*args, **kwargs)
        bound, began = _CHAT.bind(self, *args, **kwargs), next_moment()
        renderer = self._renderer()
        shaping = {name: bound.arguments.get(name) for name in _SHAPES_PROMPT}
        given, max_tokens = tuple(bound.arguments["messages"]), bound.arguments.get("max_tokens")
        messages, dropped = renderer.fit(list(given), shaping, max_tokens)
        bound.arguments["messages"] = messages
        needs_checkpoints = frames.backend.memory.needs_checkpoints
        unstable = renderer.unstable_length(messages, shaping) if needs_checkpoints else None

        call = frames.begin()
        call.began = call.handle.began = min(call.began, began)
        call.unstable = unstable
        call.chat = Chat(given, shaping["tools"] or shaping["functions"], dropped)
        try:
            handle_chat = functools.partial(StockLlama.create_chat_completion, **bound.kwargs)
            reply = frames.run(call, Phase.HANDLER, handle_chat, *bound.args)
        except BaseException:
            frames.end(call)
            raise

        def look_ahead() -> None:
            if call.reply is not None:
                said = call.said or [{"role": "assistant", "content": call.reply.text}]
                self._look_ahead(call, [*given, *said], shaping, max_tokens)

        if isinstance(reply, Iterator):
            return frames.drive(reply, call, Phase.HANDLER, owner=True, then=look_ahead)
        frames.end(call)
        look_ahead()
        if isinstance(reply, dict) and isinstance(counts := reply.get("usage"), dict):
            with_details(
                cast(dict[str, Any], counts), call, drafts=frames.backend.model.config.draft
            )
        return reply

    @_replaces(StockLlama._create_completion)
    def _create_completion(self, prompt: str | list[int], **kwargs: Any) -> Iterator[Any]:
        frames = self._prefix_frames
        if frames.within(Phase.RENDER):
            raise Rendered(prompt)
        chat = frames.within(Phase.HANDLER)
        call = chat or frames.begin()
        call.seed = call.report = call.reply = call.tokens_left = None
        call.images = images_of(prompt)
        is_echoed = bool(kwargs.get("echo")) and not kwargs.get("stream")
        call.echoes = is_echoed and kwargs.get("logprobs") is not None
        has_own_text = self.tokenizer_ is frames.backend.model.vocabulary
        chunks = Completion(self, call, prompt, kwargs).chunks(
            is_overridden=any(map(self._is_overridden, _GENERATES)),
            has_own_text=has_own_text and not self._is_overridden("detokenize"),
        )
        for chunk in frames.drive(chunks, call, Phase.COMPLETION, owner=chat is None):
            if "usage" in chunk:
                with_details(chunk["usage"], call, drafts=frames.backend.model.config.draft)
            lookahead = frames.backend.model.lookahead
            if lookahead and chat is None and chunk["choices"][0]["finish_reason"]:
                lookahead.offer(call.handle, call.options)
            yield chunk

    def _is_overridden(self, name: str) -> bool:
        """By a subclass, or by a patch on the class or on the instance."""
        return getattr(getattr(self, name), "__func__", None) is not _UNPATCHED[name]

    @_replaces(StockLlama.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None, None]:
        frames, backend = self._prefix_frames, self._prefix_frames.backend
        if frames.within(Phase.RENDER):
            raise NeedsContext
        bound = _GENERATE.bind(self, *args, **kwargs)
        reset = bound.arguments.get("reset", True)
        outer = frames.within(Phase.HANDLER, Phase.COMPLETION)
        prompt = as_tokens(list(bound.arguments["tokens"]), backend.n_vocab, outer and outer.images)
        if not len(prompt) and (reset or not self.n_tokens):
            raise EmptyPromptError("the prompt is empty, and there is no token to go on from")

        call = outer or (frames.begin() if reset else frames.to_change())
        call.running = call.opens_generation = True
        if outer is None:
            call.seed, call.echoes = None, False
        if not frames.within(Phase.COMPLETION):
            call.tokens_left = None
        bound.arguments["tokens"] = prompt.tolist()
        if (criteria := bound.arguments.get("stopping_criteria")) is not None:
            # Stock hands them another row, which is filled or not depending on what was reused.
            bound.arguments["stopping_criteria"] = lambda ids, _: criteria(
                images.as_stock(ids), backend.logits(call, len(ids) - call.n_tokens - 1)
            )
        tokens = StockLlama.generate(*bound.args, **bound.kwargs)
        with closing(frames.drive(tokens, call, Phase.GENERATE, owner=outer is None)) as driven:
            if reset:
                backend.open_generation(call, prompt)
            if call.tokens_left is None:
                yield from driven
            else:
                for token in driven:
                    yield token
                    call.tokens_left -= 1
                    if not call.tokens_left:
                        return

    @_replaces(StockLlama.reset)
    def reset(self) -> None:
        frames = self._prefix_frames
        frame = frames.local.frame
        call = frame.call if frame else frames.lifetime.use(frames.begin, running=False)
        if frames.within(Phase.GENERATE) and call.external and call.origin is Origin.NONE:
            call.n_tokens = 0  # its prompt has images, and must stay out of the cache
        else:
            frames.backend.reset(call)
        if frame is None and frames.backend.manager.guard and not frames.backend.memory.rewinds:
            frames.backend.isolate(call.handle, NO_TOKENS)  # stock clears such a memory

    @_replaces(StockLlama.eval)
    def eval(self, tokens: Sequence[int]) -> None:
        frames = self._prefix_frames
        if frames.within(Phase.RENDER):
            raise NeedsContext
        by_hand = frames.local.frame is None
        call = frames.to_change()
        frames.run(call, Phase.CALL, frames.backend.eval, call, tokens)
        if by_hand and call.external is not None and call.origin is Origin.NONE:
            call.origin = Origin.BY_HAND

    @_replaces(StockLlama.sample)
    def sample(self, *args: Any, **kwargs: Any) -> int:
        frames = self._prefix_frames
        if frames.within(Phase.GENERATE):
            return cast(int, super().sample(*args, **kwargs))
        call = frames.lifetime.use(frames.to_change)
        if call.n_tokens <= 0:
            raise EmptyPromptError("there is nothing to sample from: call eval first")
        sampler, sample = call.sampler, functools.partial(super().sample, *args, **kwargs)
        try:
            return cast(int, frames.run(call, Phase.CALL, sample))
        finally:
            call.sampler = sampler  # stock would keep a temporary one that raised

    @_replaces(StockLlama._init_sampler)
    def _init_sampler(self, *, logits_processor: Any = None, **kwargs: Any) -> CallSampler:
        chain = super()._init_sampler(**kwargs)
        return CallSampler(Sampler(chain, self._n_vocab, kwargs, logits_processor or ()))

    @_replaces(StockLlama.embed)
    def embed(self, input: str | list[str], *args: Any, **kwargs: Any) -> Any:
        if not self.context_params.embeddings:
            return super().embed(input, *args, **kwargs)  # raises
        texts = [input] if isinstance(input, str) else input
        if "" in texts and not self.tokenize(b""):
            raise EmptyPromptError("an empty text has no token to embed")
        frames = self._prefix_frames
        call = frames.begin()

        def alone_in_the_engine() -> Any:
            frames.backend.reset(call)
            self._ctx.take_engine()
            return StockLlama.embed(self, input, *args, **kwargs)

        try:
            return frames.run(call, Phase.HANDLER, alone_in_the_engine)
        finally:
            frames.end(call)

    @_replaces(StockLlama.save_state)
    def save_state(self) -> LlamaState:
        return states.save(self)

    @_replaces(StockLlama.load_state)
    def load_state(self, state: LlamaState) -> None:
        states.load(self, state)

    @_replaces(StockLlama.tokenize)
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        frames, model = self._prefix_frames, self._prefix_frames.backend.model
        if self.tokenizer_ is not model.vocabulary:
            return super().tokenize(text, add_bos, special)
        return model.tokenizer_for(frames.current().handle)(text, add_bos, special)

    @_replaces(StockLlama.tokenizer)
    def tokenizer(self) -> Vocabulary:
        return Vocabulary(self, self._prefix_loaded.lifetime)


def model_of(llm: object) -> Model | None:
    """The model behind our `Llama`, unless it runs as stock."""
    backend = llm._prefix_loaded.backend if isinstance(llm, Llama) else None
    return backend.model if backend else None


def renderer_of(llm: Llama) -> Renderer:
    """It gives the tokens that a request to `llm` would have."""
    return llm._renderer()


_UNPATCHED = {name: getattr(Llama, name) for name in (*_GENERATES, "detokenize")}
