"""Holding a reply to a client's JSON schema, with llguidance.

Upstream's own converter ignores a schema that it can't read, never returns from some patterns,
and has no limit on its work.
"""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.llama import Llama
from llamaprefix.engine.context import Logits
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.serve.refusal import Refusal

MOST_BYTES = 2**16
_LAYOUT: Any = {
    "whitespace_flexible": False,  # or a reply could be white space without end
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class Constraints:
    """One for each model."""

    def __init__(self, llm: Llama) -> None:
        self._llm = llm

    def processor(self, schema: dict[str, Any], field: str) -> Mask:
        if len(text := json.dumps(schema)) > MOST_BYTES:
            raise Refusal(400, f"the schema is longer than {MOST_BYTES:,} bytes", field)
        try:
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        except ValueError as error:
            raise Refusal(400, f"the schema can't be read: {error}", field) from error
        return Mask(LLMatcher(self._tokenizer, grammar, log_level=0), field)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._llm._model.vocab)


class Mask(QuickProcessor):
    """Forbids the tokens that the schema doesn't allow next.

    The first mask costs the most, so it is made here, and not in the engine loop.
    """

    def __init__(self, matcher: LLMatcher, field: str) -> None:
        self._matcher = matcher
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
        return self._matcher.compute_ff_tokens()

    def _catch_up(self, tokens: Tokens) -> None:
        if self._seen is not None and self._seen < len(tokens):
            self._matcher.consume_tokens(tokens[self._seen :].tolist())
            self._forbidden = None
        self._seen = len(tokens)

    def _compute(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise Refusal(400, f"the schema can't be used: {cause}", self._field)
        return np.equal(allowed, 0)
