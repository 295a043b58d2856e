"""Turning a chat into tokens with a model's template, for the server and for `ChatHandler`."""

from __future__ import annotations

import contextlib
import functools
import logging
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
from llamaprefix.chat.render.pacing import refuse_if_huge
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.engine.projector import Projector
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.errors import ArgumentError, ContextOverflow

log = logging.getLogger("llamaprefix.settings")

_DEFAULT, _FOR_TOOLS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
_FEW_MESSAGES = 32
_NO_PROJECTOR = media.Unusable("images need the model's projector, its mmproj")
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

    has_placeholders: bool = False  # for an image that can't be used, in place of an error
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
            return _unless_huge(pacing.lightly(partial(render, messages)), n_ctx)
        with pacing.heavy(pacing.TEMPLATES):
            count = _FEW_MESSAGES
            while n_ctx is not None and 2 * count <= len(messages):
                start = unflagged(render([*messages[:count], *_LAST_TURN]))
                start = media.PLACE.sub("", start)
                if (length := len(self.tokenize(start.encode(), False, True))) >= n_ctx:
                    raise ContextOverflow(length, n_ctx)
                count *= 2
            return _unless_huge(render(messages), n_ctx)

    def _tokenize(self, dialect: Dialect, prompt: str, messages: Messages) -> list[int]:
        vocabulary, chat = self.vocabulary, list(map(for_template, messages))
        add_bos = not dialect.template.format.writes_bos
        bos = [vocabulary.bos] if add_bos and vocabulary.model.add_bos_token() else []

        def of_text(text: str) -> list[int]:
            return dialect.escaper.tokens(text, lambda t, special: self.tokenize(t, False, special))

        if urls := media.urls_in(prompt, chat):
            if (projector := self.projector) is not None:
                with media.decoded(urls) as images:
                    texts = [self._stand_in(each, projector.marker) for each in images]
                    pixels = (each for each in images if not isinstance(each, media.Unusable))
                    return projector.prompt_of(
                        media.filled(prompt, chat, texts), pixels, bos, of_text
                    )
            prompt = media.filled(prompt, chat, [self._stand_in(_NO_PROJECTOR, "")] * len(urls))
        if dialect.escaper.is_needed(prompt):
            return bos + of_text(prompt)
        return self.tokenize(unflagged(prompt).encode(), add_bos, True)

    def _stand_in(self, image: media.Pixels | media.Unusable, marker: str) -> str:
        if not isinstance(image, media.Unusable):
            return marker
        if not self.has_placeholders:
            raise ArgumentError("messages", image.why)
        _say_once(image.why)
        return media.placeholder("image", image.why)


def _unless_huge(prompt: str, n_ctx: int | None) -> str:
    refuse_if_huge(unflagged(prompt), n_ctx)
    return prompt


@functools.cache
def _say_once(why: str) -> None:
    log.warning("the model reads a placeholder for an image: %s", why)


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
