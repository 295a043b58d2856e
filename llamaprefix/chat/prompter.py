"""Turning a chat into tokens with a model's template, for the server and for `ChatHandler`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata

from llamaprefix.chat.dialect import Dialect
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.parse.parser import Parser
from llamaprefix.chat.render import media, pacing, probes
from llamaprefix.chat.render.escaping import unflagged
from llamaprefix.chat.render.formats import BuiltInFormat, Format, JinjaFormat
from llamaprefix.chat.render.messages import for_template
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.engine.projector import Projector
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.errors import ArgumentError, ContextOverflow

_DEFAULT, _FOR_TOOLS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
_FEW_MESSAGES = 32
# After this, a template strips from the start of a chat all that it would from the whole.
_LAST_TURN = [probes.said("assistant", "."), probes.said("user", "")]


@dataclass(frozen=True)
class ChatPrompt:
    """A chat that is ready for the model, and how its reply is to be sampled and read."""

    tokens: list[int]
    parser: Parser
    mask: QuickProcessor | None  # None if the reply is free
    markers: frozenset[int]  # control tokens whose text the parser needs
    stops: Sequence[str]  # the template's own


@dataclass(frozen=True)
class Prompter:
    """Renders chats with one request's options. What it learns of a template stays with the model.

    Any thread may call it, but never the engine loop's: a template can take long.
    """

    vocabulary: Vocabulary
    tokenize: Tokenize
    options: ChatOptions = field(default_factory=ChatOptions)
    source: str | None = None  # a Jinja template to use in place of the model's
    chat_format: str | None = None  # or one of upstream's, by name
    projector: Projector | None = None

    runs_users_code: ClassVar[bool] = False

    def dialect(self, *, with_tools: bool) -> Dialect:
        vocabulary = self.vocabulary
        learnt: dict[Any, Dialect] = vars(vocabulary.model).setdefault("prefix_dialects", {})
        key = self.source, self.chat_format, with_tools and _FOR_TOOLS in vocabulary.metadata
        if key not in learnt:
            dialect = vocabulary.lifetime.use(
                lambda: Dialect(vocabulary, _format(vocabulary, *key))
            )
            learnt.setdefault(key, dialect)
        return learnt[key]

    def tokens(
        self, messages: Messages, arguments: Mapping[str, Any], n_ctx: int | None
    ) -> list[int]:
        """With `n_ctx`, a chat that is slow to render is refused as soon as it proves too long."""
        tools = arguments.get("tools")
        dialect = self.dialect(with_tools=bool(tools))
        prompt = self._prompt(dialect, messages, tools, n_ctx)
        return self.vocabulary.lifetime.use(self._tokenize, dialect, prompt, messages)

    def prepare(self, messages: Messages, tools: Sequence[Any] | None, n_ctx: int) -> ChatPrompt:
        """It raises whatever is wrong with the chat, its tools or its schema."""
        options, dialect = self.options, self.dialect(with_tools=bool(tools))
        use = self.vocabulary.lifetime.use
        prompt = self._prompt(dialect, messages, tools, n_ctx)
        functions = dialect.callable(messages, tools, options)
        start = dialect.start(prompt, messages, options)
        mask = use(dialect.mask, start, functions, options)
        return ChatPrompt(
            use(self._tokenize, dialect, prompt, messages),
            dialect.parser(start, functions, options, is_masked=mask is not None),
            mask,
            dialect.markers[bool(functions)],
            dialect.template.format.stops,
        )

    def _prompt(
        self, dialect: Dialect, messages: Messages, tools: Sequence[Any] | None, n_ctx: int | None
    ) -> str:
        render = partial(dialect.prompt, tools=tools, options=self.options)
        with contextlib.suppress(pacing.TooSlow):
            return pacing.lightly(partial(render, messages))
        with pacing.heavy(pacing.TEMPLATES):
            count = _FEW_MESSAGES
            while n_ctx is not None and 2 * count <= len(messages):
                start = unflagged(render([*messages[:count], *_LAST_TURN]))
                start = media.PLACE.sub("", start)
                if (length := len(self.tokenize(start.encode(), False, True))) >= n_ctx:
                    raise ContextOverflow(length, n_ctx)
                count *= 2
            return render(messages)

    def _tokenize(self, dialect: Dialect, prompt: str, messages: Messages) -> list[int]:
        add_bos, chat = not dialect.template.format.writes_bos, list(map(for_template, messages))
        has_spelt_markers = dialect.escaper.is_needed(prompt)

        def of_text(text: str) -> list[int]:
            return dialect.escaper.tokens(text, lambda t, special: self.tokenize(t, False, special))

        def bos() -> list[int]:
            return (
                [self.vocabulary.bos] if add_bos and self.vocabulary.model.add_bos_token() else []
            )

        if not any("images" in message for message in chat):
            if has_spelt_markers:
                return bos() + of_text(prompt)
            return self.tokenize(unflagged(prompt).encode(), add_bos, True)
        if (projector := self.projector) is None:
            raise ArgumentError("messages", "images need the model's projector: give its mmproj")
        text, urls = media.with_markers(prompt, chat, projector.marker)
        with media.decoded(urls) as pixels:
            if has_spelt_markers:
                return projector.prompt_of_parts(text, pixels, bos(), of_text)
            return projector.prompt_of(unflagged(text), pixels, add_bos)


def _format(
    vocabulary: Vocabulary, source: str | None, name: str | None, for_tools: bool
) -> Format:
    """The one that stock would take, unless the model has another for tools."""
    metadata = vocabulary.metadata
    if source is None:
        name = name or guess_chat_format_from_gguf_metadata(metadata) or "chat_template.default"
        if name == "chat_template.default":
            source = metadata.get(_FOR_TOOLS if for_tools else _DEFAULT)
            name = "llama-2"
        else:
            source = metadata.get(f"tokenizer.{name}")
        if source is None:
            return BuiltInFormat.named(name)
    ids = vocabulary.bos, vocabulary.eos
    bos, eos = ("" if token == -1 else vocabulary.model.token_get_text(token) for token in ids)
    return JinjaFormat(source, bos, eos)
