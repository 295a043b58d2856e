"""A model's vocabulary and chat template without its weights, for seeing what a prompt will be."""

from __future__ import annotations

import os
from typing import Any, NoReturn

from llama_cpp.llama import Llama as StockLlama

from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.renderer import Rendered, Renderer, require_plain_format
from llamaprefix.core.memory import Memory
from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.engine.kinds import classify
from llamaprefix.engine.upstream import suppress_stdout_stderr


class Vocabulary(StockLlama):
    def __init__(self, model_path: str | os.PathLike[str], chat_format: str | None = None) -> None:
        require_plain_format(chat_format)
        with suppress_stdout_stderr(disable=False):  # it warns of a context that is never used
            super().__init__(
                os.fspath(model_path), vocab_only=True, chat_format=chat_format, verbose=False
            )
        self.reader = CheckedTokenizer(self, Lifetime())
        self.namespace: str | None = ""

    def renderer(
        self,
        n_ctx: int,
        namespace: str | None = "",
        *,
        trims: bool = False,
        handler: Prompter | None = None,
    ) -> Renderer:
        """It remembers tokenized text for that namespace alone, and with None not at all."""
        view = object.__new__(_View)
        vars(view).update(vars(self), namespace=namespace, owner=self, chat_handler=handler)
        return Renderer(view, n_ctx, trims=trims)

    def kind_of_memory(self) -> Memory:
        return classify(self._model.model, has_weights=False)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        if special and self.namespace is not None:
            return self.reader.tokenize_long(text, add_bos, self.namespace)
        return self.reader.tokenize(text, add_bos, special)

    def _create_completion(self, prompt: str | list[int], *args: Any, **kwargs: Any) -> NoReturn:
        raise Rendered(prompt)


class _View(Vocabulary):
    def close(self) -> None:
        """Its owner frees the model."""
