"""Holding a reply to a grammar, with llguidance.

Upstream's own converter ignores a schema that it can't read, never returns from some patterns,
and has no limit on its work.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as api
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.engine.segments import piece_of
from llamaprefix.engine.upstream import library
from llamaprefix.errors import ArgumentError

_MOST_FORCED = 256  # bytes; they go to llama.cpp's tokenizer, and no draft is longer
_NO_TEXT = b"\xff"  # before a token, this tells llguidance that no text can match it


def guided_vocabulary(vocab: api.llama_vocab_p, markers: Collection[int]) -> LLTokenizer:
    """The tokens in `markers` count as their text, as they do for the parser. It takes a second."""
    ids = range(api.llama_vocab_n_tokens(vocab))
    ends = {token for token in ids if api.llama_vocab_is_eog(vocab, token)}
    pieces = []
    for token in ids:
        is_text = token in markers or piece_of(vocab, token, special=False)
        prefix = b"" if is_text and token not in ends else _NO_TEXT
        pieces.append(prefix + piece_of(vocab, token, special=True))
    tokenize = ctypes.cast(library.llama_tokenize, ctypes.c_void_p).value
    make: Any = LLTokenizer.from_llamacpp  # type: ignore[attr-defined]
    tokenizer: LLTokenizer = make(
        tokens=pieces, vocab_ptr=vocab, tokenize_fptr=tokenize, eos_token=sorted(ends), slices=None
    )
    return tokenizer


class Mask(QuickProcessor):
    """Forbids the tokens that a Lark grammar doesn't allow next. `field` is to blame for errors.

    The first mask costs the most, so it is made here, and not in the engine loop.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, field: str) -> None:
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        self._field = field
        self._seen: int | None = None
        self._forbidden: NDArray[np.bool_] | None = self._compute()

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        self._catch_up(tokens)
        if self._forbidden is None:
            self._forbidden = self._compute()
        logits[self._forbidden] = -np.inf
        return logits

    def forced(self, tokens: Tokens) -> list[int]:
        self._catch_up(tokens)
        text = self._matcher.compute_ff_bytes()[:_MOST_FORCED]
        return self._tokenizer.tokenize_partial(text, None)[0] if text else []

    def _catch_up(self, tokens: Tokens) -> None:
        if self._seen is not None and self._seen < len(tokens):
            self._matcher.consume_tokens(tokens[self._seen :].tolist())
            self._forbidden = None
        self._seen = len(tokens)

    def _compute(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise ArgumentError(self._field, f"the schema can't be used: {cause}")
        return np.equal(allowed, 0)
