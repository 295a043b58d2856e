"""Stock's tokenizer, which would abort on a bad id and crash after `close()`."""

from __future__ import annotations

from typing import Any

from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.engine.validation import as_tokens


class CheckedTokenizer(LlamaTokenizer):
    def __init__(self, llm: StockLlama, lifetime: Lifetime) -> None:
        super().__init__(llm)
        self._lifetime = lifetime
        self._n_vocab = llm.n_vocab()

    def tokenize(self, *args: Any, **kwargs: Any) -> list[int]:
        with self._lifetime:
            return super().tokenize(*args, **kwargs)

    def detokenize(self, tokens: list[int], *args: Any, **kwargs: Any) -> bytes:
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self._n_vocab:
            as_tokens(tokens, self._n_vocab)  # raises
        with self._lifetime:
            return super().detokenize(tokens, *args, **kwargs)
