"""A model's vocabulary and chat template without its weights, for seeing what a prompt will be."""

from __future__ import annotations

import os
from typing import Any, NoReturn

from llama_cpp import llama_cpp as api
from llama_cpp._utils import suppress_stdout_stderr
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.core.memory import Dense, Hybrid, Memory, SlidingWindow
from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.dropin.prompts import (
    NEXT_TURNS,
    REFUSALS,
    Rendered,
    completion_tokens,
    fit_messages,
    require_plain_format,
    shared_start,
)
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.dropin.trimming import Messages
from llamaprefix.engine.settings import hyperparameter
from llamaprefix.engine.validation import as_tokens


class Vocabulary(StockLlama):
    def __init__(self, model_path: str | os.PathLike[str], chat_format: str | None = None) -> None:
        require_plain_format(chat_format)
        with suppress_stdout_stderr(disable=False):  # it warns of a context that is never used
            super().__init__(
                os.fspath(model_path), vocab_only=True, chat_format=chat_format, verbose=False
            )
        self.reader = CheckedTokenizer(self, Lifetime())
        self.namespace = ""

    def within(self, namespace: str) -> Vocabulary:
        """A view that remembers tokenized text for that namespace alone."""
        view = object.__new__(_View)
        vars(view).update(vars(self), namespace=namespace, owner=self)
        return view

    def kind_of_memory(self) -> Memory:
        model = self._model.model
        if api.llama_model_is_recurrent(model) or api.llama_model_is_hybrid(model):
            return Hybrid(0)
        window = hyperparameter(model, "attention.sliding_window")
        return SlidingWindow(int(window)) if window.isdigit() and int(window) else Dense()

    def tokens(self, prompt: Any, tools: Any = None) -> Tokens:
        """Of text, ids or messages."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            try:
                self.create_chat_completion(prompt, tools=tools)
            except Rendered as rendered:
                prompt = rendered.prompt
        ids = completion_tokens(self, prompt) if isinstance(prompt, str) else prompt
        return as_tokens(ids, self.n_vocab())

    def trimmed(
        self, messages: Messages, tools: Any, n_ctx: int, max_tokens: int | None
    ) -> Messages:
        return fit_messages(
            self, messages, lambda kept: self.tokens(kept, tools), n_ctx, max_tokens
        )[0]

    def stable_length(self, messages: Messages, tools: Any) -> int:
        try:
            return len(shared_start(lambda chat: self.tokens(chat, tools), messages, NEXT_TURNS))
        except REFUSALS:
            return 0

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        if special:
            return self.reader.tokenize_long(text, add_bos, self.namespace)
        return self.reader.tokenize(text, add_bos, special)

    def _create_completion(self, prompt: str | list[int], *args: Any, **kwargs: Any) -> NoReturn:
        raise Rendered(prompt)


class _View(Vocabulary):
    def close(self) -> None:
        """Its owner frees the model."""
