"""Holding a reply to a client's JSON schema, with llguidance.

Upstream's own converter ignores a schema that it can't read, never returns from some patterns,
and has no limit on its work.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.llama import Llama
from llamaprefix.engine.context import Logits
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

    def processor(self, schema: dict[str, Any], field: str, bias: Mapping[str, float]) -> Mask:
        if len(text := json.dumps(schema)) > MOST_BYTES:
            raise Refusal(400, f"the schema is longer than {MOST_BYTES:,} bytes", field)
        try:
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        except ValueError as error:
            raise Refusal(400, f"the schema can't be read: {error}", field) from error
        mask = Mask(LLMatcher(self._tokenizer, grammar, log_level=0), field, bias)
        mask.check()
        return mask

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._llm._model.vocab)


class Mask:
    """A logits processor. It adds the bias too, since upstream drops both if it is given both."""

    def __init__(self, matcher: LLMatcher, field: str, bias: Mapping[str, float]) -> None:
        self._matcher = matcher
        self._field = field
        self._bias = bias
        self._seen: int | None = None

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        if self._seen is not None:
            self._matcher.consume_tokens(tokens[self._seen :].tolist())
        self._seen = len(tokens)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self.check()
        for token, bias in self._bias.items():
            logits[int(token)] += bias
        logits[allowed == 0] = -np.inf
        return logits

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise Refusal(400, f"the schema can't be used: {cause}", self._field)
