"""A client's JSON schema as a grammar. Upstream would ignore one that it can't convert."""

from __future__ import annotations

import json
import re
from typing import Any

from llama_cpp.llama_grammar import LlamaGrammar

from llamaprefix.serve.refusal import Refusal

MOST_BYTES, MOST_DEPTH, MOST_KEYS, MOST_REPEATS = 2**16, 32, 256, 10_000
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")


def grammar_of(schema: dict[str, Any], field: str) -> LlamaGrammar:
    try:
        if _repeats(schema, MOST_DEPTH) > MOST_REPEATS:
            raise ValueError(f"its lengths and counts add up to more than {MOST_REPEATS:,}")
        if len(text := json.dumps(schema)) > MOST_BYTES:
            raise ValueError(f"it is longer than {MOST_BYTES:,} bytes")
        return LlamaGrammar.from_json_schema(text, verbose=False)
    except Exception as error:  # the converter asserts, and trips over what it doesn't expect
        raise Refusal(400, f"the schema can't be used: {error}", field) from error


def _repeats(value: Any, depth: int) -> float:
    """The converter writes out every repetition, and each tail of an object's properties."""
    if not isinstance(value, dict | list):
        return 0
    if depth == 0:
        raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
    if isinstance(value, list):
        return sum(_repeats(item, depth - 1) for item in value)
    if len(value) > MOST_KEYS:
        raise ValueError(f"an object has more than {MOST_KEYS} keys")
    counts = [count for name in _COUNTS if isinstance(count := value.get(name), int | float)]
    if isinstance(pattern := value.get("pattern"), str):
        bounds = ",".join(re.findall(r"\{([^{}]*)\}", pattern))
        counts += map(int, re.findall(r"\d[\d_]*", bounds))
    return sum(map(abs, counts)) + sum(_repeats(item, depth - 1) for item in value.values())
