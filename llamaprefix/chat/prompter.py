"""Choosing a model's template, and turning a chat into tokens with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata

from llamaprefix.chat.dialect import Dialect
from llamaprefix.chat.formats import BuiltInFormat, Format, JinjaFormat
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.trimming import Messages

_DEFAULT, _FOR_TOOLS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"


class Prompter:
    """The part of our chat handlers that needs only a vocabulary.

    `source` is a template to use in place of the model's. It keeps no state: what was learnt of a
    template stays with the model.
    """

    def __init__(self, options: ChatOptions, source: str | None = None) -> None:
        self._options = options
        self._source = source

    def dialect(self, llm: StockLlama, *, with_tools: bool) -> Dialect:
        learnt: dict[Any, Dialect] = vars(llm._model).setdefault("prefix_dialects", {})
        key = self._source, llm.chat_format, with_tools and _FOR_TOOLS in llm.metadata
        return learnt.get(key) or learnt.setdefault(key, Dialect(llm, _format(llm, *key)))

    def tokens(self, llm: StockLlama, messages: Messages, tools: Sequence[Any] | None) -> list[int]:
        dialect = self.dialect(llm, with_tools=bool(tools))
        return self._tokenize(llm, dialect, dialect.prompt(messages, tools, self._options))

    def _tokenize(self, llm: StockLlama, dialect: Dialect, prompt: str) -> list[int]:
        add_bos = not dialect.template.format.writes_bos
        return llm.tokenize(prompt.encode(), add_bos=add_bos, special=True)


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
