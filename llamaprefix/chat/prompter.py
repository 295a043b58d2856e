"""Choosing a model's template, and turning a chat into tokens with it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata

from llamaprefix import forking
from llamaprefix.chat import media, pacing, probes
from llamaprefix.chat.dialect import Dialect
from llamaprefix.chat.escaping import unflagged
from llamaprefix.chat.formats import BuiltInFormat, Format, JinjaFormat
from llamaprefix.chat.messages import for_template
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.trimming import Messages
from llamaprefix.engine.projector import Projector
from llamaprefix.errors import ArgumentError, ContextOverflow

_DEFAULT, _FOR_TOOLS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
_FEW_MESSAGES = 32
# After this, a template strips from the start of a chat all that it would from the whole.
_LAST_TURN = [probes.said("assistant", "."), probes.said("user", "")]
_loading = forking.fork_safe_lock(forking.Order.CACHE)


class Prompter:
    """The part of our chat handlers that needs only a vocabulary.

    `source` is a template to use in place of the model's, and `mmproj` the file of its projector.
    It keeps no state: what was learnt of a template, and the projector, stay with the model.
    """

    def __init__(
        self, options: ChatOptions, source: str | None = None, mmproj: str | None = None
    ) -> None:
        self._options = options
        self._source = source
        self._mmproj = mmproj

    def projector(self, llm: StockLlama) -> Projector | None:
        if self._mmproj is None:
            return None
        loaded = getattr(llm, "_prefix_loaded", None)
        use = loaded.lifetime.use if loaded else operator.call
        with _loading:
            known: dict[str, Projector] = vars(llm._model).setdefault("prefix_projectors", {})
            if self._mmproj not in known:
                known[self._mmproj] = Projector.load(llm, self._mmproj, use)
            return known[self._mmproj]

    def dialect(self, llm: StockLlama, *, with_tools: bool) -> Dialect:
        learnt: dict[Any, Dialect] = vars(llm._model).setdefault("prefix_dialects", {})
        key = self._source, llm.chat_format, with_tools and _FOR_TOOLS in llm.metadata
        return learnt.get(key) or learnt.setdefault(key, Dialect(llm, _format(llm, *key)))

    def tokens(
        self, llm: StockLlama, messages: Messages, tools: Sequence[Any] | None, n_ctx: int | None
    ) -> list[int]:
        """With `n_ctx`, a chat that is slow to render is refused as soon as it proves too long."""
        dialect = self.dialect(llm, with_tools=bool(tools))
        prompt = self._prompt(llm, dialect, messages, tools, n_ctx)
        return self._tokenize(llm, dialect, prompt, messages)

    def _prompt(
        self,
        llm: StockLlama,
        dialect: Dialect,
        messages: Messages,
        tools: Sequence[Any] | None,
        n_ctx: int | None,
    ) -> str:
        render = partial(dialect.prompt, tools=tools, options=self._options)
        with contextlib.suppress(pacing.TooSlow):
            return pacing.lightly(partial(render, messages))
        with pacing.heavy(pacing.TEMPLATES):
            count = _FEW_MESSAGES
            while n_ctx is not None and 2 * count <= len(messages):
                start = unflagged(render([*messages[:count], *_LAST_TURN]))
                start = media.PLACE.sub("", start)
                if (length := len(llm.tokenize(start.encode(), False, True))) >= n_ctx:
                    raise ContextOverflow(length, n_ctx)
                count *= 2
            return render(messages)

    def _tokenize(
        self, llm: StockLlama, dialect: Dialect, prompt: str, messages: Messages
    ) -> list[int]:
        add_bos, chat = not dialect.template.format.writes_bos, list(map(for_template, messages))
        has_spelt_markers = dialect.escaper.is_needed(prompt)

        def of_text(text: str) -> list[int]:
            return dialect.escaper.tokens(text, lambda t, special: llm.tokenize(t, False, special))

        def bos() -> list[int]:
            return [llm.token_bos()] if add_bos and llm._model.add_bos_token() else []

        if not any("images" in message for message in chat):
            if has_spelt_markers:
                return bos() + of_text(prompt)
            return llm.tokenize(unflagged(prompt).encode(), add_bos=add_bos, special=True)
        if (projector := self.projector(llm)) is None:
            raise ArgumentError("messages", "images need the model's projector: give its mmproj")
        text, urls = media.with_markers(prompt, chat, projector.marker)
        with media.decoded(urls) as pixels:
            if has_spelt_markers:
                return projector.prompt_of_parts(text, pixels, bos(), of_text)
            return projector.prompt_of(unflagged(text), pixels, add_bos)


def _format(llm: StockLlama, source: str | None, name: str | None, for_tools: bool) -> Format:
    """The one that stock would take, unless the model has another for tools."""
    if source is None:
        name = name or guess_chat_format_from_gguf_metadata(llm.metadata) or "chat_template.default"
        if name == "chat_template.default":
            source = llm.metadata.get(_FOR_TOOLS if for_tools else _DEFAULT)
            name = "llama-2"
        else:
            source = llm.metadata.get(f"tokenizer.{name}")
        if source is None:
            return BuiltInFormat.named(name)
    ids = llm.token_bos(), llm.token_eos()
    bos, eos = ("" if token == -1 else llm._model.token_get_text(token) for token in ids)
    return JinjaFormat(source, bos, eos)
