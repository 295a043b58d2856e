"""Turning text, ids or chat messages into the tokens that a request would evaluate."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jinja2
from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_chat_format import LlamaChatCompletionHandlerRegistry

from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.dropin.attributes import RequestAttributes
from llamaprefix.dropin.context import NeedsContext
from llamaprefix.dropin.frames import Phase
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.dropin.trimming import Messages, messages_to_drop
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import ConfigError, PromptError
from llamaprefix.runtime.cache import Prompt, Tools

_USER, _OTHER_USER = {"role": "user", "content": "a"}, {"role": "user", "content": "7"}
_REPLY, _OTHER_REPLY = {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "7"}
_CONTINUATIONS = ([_USER], [_OTHER_USER], [_REPLY, _USER], [_OTHER_REPLY, _USER])
NEXT_TURNS: Sequence[Messages] = ([], [_USER], [_REPLY, _USER])
Render = Callable[[Messages], Tokens]
REFUSALS = (ValueError, TypeError, LookupError, RecursionError, jinja2.TemplateError)


class Rendered(BaseException):
    """Carries a chat handler's prompt out of it. No handler catches a BaseException."""

    def __init__(self, prompt: str | list[int]) -> None:
        self.prompt = prompt


class Renderer:
    def __init__(self, llm: RequestAttributes) -> None:
        self._llm = llm
        self._backend = llm._prefix_frames.backend

    def request(self, prompt: Prompt, tools: Tools) -> tuple[Tokens, tuple[int, ...]]:
        dropped: tuple[int, ...] = ()
        if (messages := _as_messages(prompt)) is not None:
            messages, dropped = self.fit(messages, {"tools": tools}, None)
            tokens = self.render(messages, {"tools": tools})
        else:
            tokens = self._tokens(prompt)
        if len(tokens) >= (n_ctx := self._backend.n_ctx):
            raise PromptError(f"Requested tokens ({len(tokens)}) exceed context window of {n_ctx}")
        return tokens, dropped

    def prefix(self, prompt: Prompt, tools: Tools) -> Tokens:
        if (messages := _as_messages(prompt)) is None:
            return self._tokens(prompt)
        return shared_start(
            partial(self.render, arguments={"tools": tools}), messages, _CONTINUATIONS
        )

    def forget(self) -> None:
        if isinstance(tokenizer := self._llm.tokenizer_, CheckedTokenizer):
            tokenizer.forget()

    def stable_length(self, messages: Messages, arguments: Mapping[str, Any]) -> int:
        """How much of this chat's prompt any next turn will start with, or 0 if unknown."""
        handler = self._llm.chat_handler
        if handler is not None and not _only_formats(handler):
            return 0  # the user's own handler may have side effects, so it runs only once
        try:
            return len(
                shared_start(partial(self.render, arguments=arguments), messages, NEXT_TURNS)
            )
        except Exception:  # only a checkpoint is lost; the request's own errors come later
            return 0

    def fit(
        self, messages: Messages, arguments: Mapping[str, Any], max_tokens: int | None
    ) -> tuple[Messages, tuple[int, ...]]:
        """The messages that `overflow` keeps, and the indices of those that it drops."""
        if self._backend.config.overflow != "trim":
            return messages, ()

        try:
            return fit_messages(
                self._llm,
                messages,
                lambda kept: self.render(kept, arguments),
                self._backend.n_ctx,
                max_tokens,
            )
        except PromptError:  # the handler has no prompt to measure
            return messages, ()

    def render(self, messages: Messages, arguments: Mapping[str, Any]) -> Tokens:
        """Run the chat handler as far as its first completion."""
        copies = copy.deepcopy({"messages": list(messages), **arguments})  # some handlers edit them
        frames = self._llm._prefix_frames
        request = self._backend.new_request(frames.latest.options, frames.latest, inherit=False)
        try:
            with frames.enter(request, Phase.RENDER), contextlib.suppress(NeedsContext):
                StockLlama.create_chat_completion(self._llm, **copies)
        except Rendered as rendered:
            return self._tokens(rendered.prompt)
        raise PromptError("this chat handler evaluates its own prompt, so the cache never sees one")

    def _tokens(self, prompt: object) -> Tokens:
        if isinstance(prompt, str):
            with self._llm._prefix_loaded.lifetime:
                prompt = completion_tokens(self._llm, prompt)
        return as_tokens(prompt, self._backend.n_vocab)


def completion_tokens(llm: StockLlama, text: str) -> list[int]:
    """With the special tokens that stock's `create_completion` puts round a text."""
    model = llm._model
    first, separator = model.token_cls(), model.token_sep()
    ids = [first] if model.add_bos_token() and first != -1 else []
    ids += llm.tokenize(text.encode(), add_bos=False, special=True) if text else []
    if model.add_eos_token() or separator != -1:
        ids.append(separator if separator != -1 else llm.token_eos())
    return ids


def fit_messages(
    llm: StockLlama, messages: Messages, render: Render, n_ctx: int, max_tokens: int | None
) -> tuple[Messages, tuple[int, ...]]:
    def without(dropped: tuple[int, ...]) -> Messages:
        skip = set(dropped)
        return [message for index, message in enumerate(messages) if index not in skip]

    dropped = messages_to_drop(
        messages,
        n_ctx,
        max_tokens,
        prompt_size=lambda dropped: len(render(without(dropped))),
        text_size=lambda text: len(llm.tokenize(text.encode(), add_bos=False)),
    )
    return without(dropped), dropped


def shared_start(render: Render, messages: Messages, continuations: Sequence[Messages]) -> Tokens:
    prompts, refusals = [], []
    for continuation in continuations:
        try:
            prompts.append(render([*messages, *continuation]))
        except REFUSALS as refusal:  # many templates insist that roles alternate
            refusals.append(refusal)
    if len(prompts) < 2:
        raise refusals[0]
    return reduce(lambda a, b: a[: common_prefix(a, b)], prompts)


def require_plain_format(name: str | None) -> None:
    """It must be one of upstream's handlers that do no more than fill in a template."""
    handlers = LlamaChatCompletionHandlerRegistry._chat_handlers
    known = sorted(each for each, handler in handlers.items() if _only_formats(handler))
    if name not in (None, *known):
        raise ConfigError(f"--chat-format must be one of {', '.join(known)}")


def _only_formats(handler: object) -> bool:
    return getattr(handler, "__qualname__", "").startswith("chat_formatter_to_")


def _as_messages(prompt: Any) -> Messages | None:
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return None
    for index, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and "role" in message):
            raise PromptError(f"message {index} must be a dict with a 'role'")
    return prompt
