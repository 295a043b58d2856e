"""Turning text, ids or chat messages into the tokens that a request would evaluate."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

from llamaprefix.chat.render.pacing import refuse_if_huge
from llamaprefix.chat.render.recognition import chat_target
from llamaprefix.chat.render.trimming import Messages, messages_to_drop
from llamaprefix.core.images import FIRST_ID, is_cell
from llamaprefix.core.targets import Target, starting_with
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix
from llamaprefix.engine.projector import Image, images_of
from llamaprefix.engine.validation import as_tokens
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.errors import (
    TEMPLATE_FAULTS,
    ContextOverflow,
    EmptyPromptError,
    PromptError,
)

PromptLike = str | Sequence[int] | Tokens | Messages
Tools = Sequence[Mapping[str, Any]] | None
Arguments = Mapping[str, Any]  # those of `create_chat_completion` that shape the prompt

_USER, _OTHER_USER = {"role": "user", "content": "a"}, {"role": "user", "content": "7"}
_REPLY, _OTHER_REPLY = {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "7"}
_CONTINUATIONS = ([_USER], [_OTHER_USER], [_REPLY, _USER], [_OTHER_REPLY, _USER])
_NEXT_TURNS = ([_USER], [_REPLY, _USER])


class Breakpoint(NamedTuple):
    """A place in a chat that its caller expects later requests to share."""

    message: int  # an index
    text: str  # that message's, up to there


class Formatter(Protocol):
    """Makes a chat's prompt: a `Prompter`, or the chat handler of a `Llama`."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def tokenize(self) -> Tokenize: ...

    @property
    def runs_users_code(self) -> bool:
        """Such code may have side effects, so it is not run just for a head start."""

    def tokens(self, messages: Messages, arguments: Arguments, n_ctx: int | None) -> object: ...


class Renderer:
    """Answers questions about the tokens of a prompt, which is text, ids or a chat.

    It keeps the `images` of all that it has rendered, so it serves one request. With `trims`, a
    chat that doesn't fit `n_ctx` loses its oldest messages. The engine loop never calls it.
    """

    def __init__(self, formatter: Formatter, n_ctx: int, *, trims: bool = False) -> None:
        self._formatter = formatter
        self._vocabulary = formatter.vocabulary
        self._n_ctx = n_ctx
        self._trims = trims
        self.images: dict[bytes, Image] = {}

    def request(
        self, prompt: PromptLike, tools: Tools, max_tokens: int | None = None
    ) -> tuple[Tokens, tuple[int, ...]]:
        """What a request would evaluate, and the messages that it would drop to fit."""
        dropped: tuple[int, ...] = ()
        if (messages := _as_messages(prompt)) is not None:
            messages, dropped = self.fit(messages, {"tools": tools}, max_tokens)
            tokens = self.render(messages, {"tools": tools})
        else:
            tokens = self._fitting(prompt)
        if len(tokens) >= self._n_ctx:
            raise ContextOverflow(len(tokens), self._n_ctx)
        return tokens, dropped

    def whole(self, prompt: PromptLike, tools: Tools) -> list[int]:
        """Untrimmed, and however long. Each cell of an image is -1."""
        if (messages := _as_messages(prompt)) is None:
            tokens = self._tokens(prompt)
        else:
            tokens = self.render(messages, {"tools": tools}, must_fit=False)
        return [token if token < FIRST_ID else -1 for token in tokens.tolist() if is_cell(token)]

    def prefix(self, prompt: PromptLike, tools: Tools) -> Tokens:
        """What every request that goes on from `prompt` starts with."""
        if (messages := _as_messages(prompt)) is None:
            return self._fitting(prompt)
        return self._shared_start(messages, {"tools": tools}, _CONTINUATIONS, [])

    def target(self, prompt: PromptLike, tools: Tools) -> Target:
        """What `forget` deletes: all that starts with the prompt, and a chat in any rendering."""
        if (messages := _as_messages(prompt)) is None:
            if not len(prefix := self._tokens(prompt)):
                raise EmptyPromptError("the prompt is empty")
            return starting_with(prefix)

        octets = self._vocabulary.octets

        def text_of(chat: Messages) -> bytes:
            with contextlib.suppress(*TEMPLATE_FAULTS):
                return octets(self.render(chat, {}, must_fit=False))
            return b""

        prefix = Renderer(self._formatter, sys.maxsize).prefix(prompt, tools)
        return chat_target(messages, prefix, text_of, octets)

    def continuation(self, prompt: PromptLike, tokens: Tokens, ending: object) -> Tokens:
        """The tokens of `ending` after `prompt`, which has `tokens`.

        Text is tokenized together with a text prompt, unless that would change the prompt's tokens.
        """
        if isinstance(ending, str):
            whole = self._tokens(prompt + ending) if isinstance(prompt, str) else NO_TOKENS
            if common_prefix(whole, tokens) == len(tokens):
                ending = whole[len(tokens) :]
            else:
                ending = self._formatter.tokenize(ending.encode(), False, True)
        ids = as_tokens(ending, self._vocabulary.size)
        if len(tokens) + len(ids) > self._n_ctx:
            raise ContextOverflow(len(tokens) + len(ids), self._n_ctx)
        return ids

    def next_turns(
        self, messages: Messages, arguments: Arguments, max_tokens: int | None
    ) -> tuple[Tokens | None, Tokens | None]:
        """What the next prompt of a chat will start with, after a short question and a long one.

        The long one takes an eighth of the context, and gives None unless it would trim more.
        """
        if self._formatter.runs_users_code:
            return None, None
        calls = messages[-1].get("tool_calls")
        opening = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        turns = [[opening | {"content": text}] for text in ("a", "7")]

        def start_after(question: str) -> tuple[Tokens, tuple[int, ...]]:
            kept, dropped = self.fit(
                [*messages, opening | {"content": question}], arguments, max_tokens
            )
            return self._shared_start(kept[:-1], arguments, turns, []), dropped

        start, dropped = start_after("a")
        trimmed, more = start_after(" a" * (self._n_ctx // 8)) if self._trims else (None, dropped)
        if len(start) >= self._n_ctx:
            return None, None
        return start, trimmed if more != dropped else None

    def positions(
        self, messages: Messages, arguments: Arguments, breakpoints: Sequence[Breakpoint]
    ) -> tuple[int, ...]:
        """How many of the prompt's tokens lie before each breakpoint."""
        positions = []
        with contextlib.suppress(*TEMPLATE_FAULTS):  # they are only hints
            prompt = self.render(messages, arguments) if breakpoints else NO_TOKENS
            for index, text in breakpoints:
                cut = [*messages[:index], {**messages[index], "content": f"{text}\0"}]
                positions.append(common_prefix(prompt, self.render(cut, arguments)))
        return tuple(positions)

    def unstable_length(self, messages: Messages, arguments: Arguments) -> int | None:
        """How much of the end of this chat's prompt a next turn may change, or None if unknown.

        Only the last two questions are rendered for it, so a long chat costs no more.
        """
        if self._formatter.runs_users_code:
            return None
        try:
            asked = [index for index, each in enumerate(messages) if each["role"] == "user"]
            if len(asked) > 2:
                messages = [*messages[: asked[0]], *messages[asked[-2] :]]
            prompt = self.render(messages, arguments)
            return len(prompt) - len(self._shared_start(messages, arguments, _NEXT_TURNS, [prompt]))
        except Exception:  # only a checkpoint is lost; the request's own errors come later
            return None

    def fit(
        self, messages: Messages, arguments: Arguments, max_tokens: int | None
    ) -> tuple[Messages, tuple[int, ...]]:
        """The messages that `overflow` keeps, and the indices of those that it drops."""
        if not self._trims:
            return messages, ()

        def without(dropped: tuple[int, ...]) -> Messages:
            skip = set(dropped)
            return [message for index, message in enumerate(messages) if index not in skip]

        def size_without(dropped: tuple[int, ...]) -> int:
            try:
                return len(self.render(without(dropped), arguments))
            except ContextOverflow as overflow:
                return overflow.tokens

        try:
            dropped = messages_to_drop(
                messages,
                self._n_ctx,
                max_tokens,
                prompt_size=size_without,
                text_size=lambda text: len(
                    self._formatter.tokenize(text.encode(errors="replace"), False, False)
                ),
            )
        except PromptError:  # the handler has no prompt to measure
            return messages, ()
        return without(dropped), dropped

    def render(self, messages: Messages, arguments: Arguments, *, must_fit: bool = True) -> Tokens:
        """With `must_fit`, it may raise `ContextOverflow` where that saves much time."""
        n_ctx = self._n_ctx if must_fit else None
        return self._tokens(self._formatter.tokens(messages, arguments, n_ctx))

    def _fitting(self, prompt: object) -> Tokens:
        if isinstance(prompt, str):
            refuse_if_huge(prompt, self._n_ctx)
        return self._tokens(prompt)

    def _tokens(self, prompt: object) -> Tokens:
        if isinstance(prompt, str):
            ids = self._formatter.tokenize(prompt.encode(), False, True) if prompt else []
            prompt = [*self._vocabulary.opening, *ids, *self._vocabulary.closing]
        self.images |= images_of(prompt)
        return as_tokens(prompt, self._vocabulary.size, images_of(prompt))

    def _shared_start(
        self,
        messages: Messages,
        arguments: Arguments,
        continuations: Sequence[Messages],
        prompts: list[Tokens],
    ) -> Tokens:
        """Of `prompts`, and of the chat with each continuation that the template accepts."""
        refusals = []
        for continuation in continuations:
            try:
                prompts.append(self.render([*messages, *continuation], arguments))
            except ContextOverflow:
                raise
            except TEMPLATE_FAULTS as refusal:  # many templates insist that roles alternate
                refusals.append(refusal)
        if len(prompts) < 2:
            raise refusals[0]
        return reduce(lambda a, b: a[: common_prefix(a, b)], prompts)


def _as_messages(prompt: Any) -> Messages | None:
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return None
    for index, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and "role" in message):
            raise PromptError(f"message {index} must be a dict with a 'role'")
    return prompt
