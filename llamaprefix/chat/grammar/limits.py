"""Bounds on what drives llguidance's stack, time and memory, checked before it sees a schema.

Its own fuel limits the work on each token, but not the work of reading a schema.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

MOST_NESTING = 128  # of any JSON that a caller sends
MOST_SCHEMA_BYTES = 2**16
MOST_REFERENCE_DEPTH = 1024
MOST_PROPERTIES = 1024  # of one object
MOST_PATTERNS, LONGEST_PATTERN = 256, 2048  # of one request; characters
MOST_KEY_PATTERNS = 32
MOST_BRANCHES = 2**16  # of the patterns that one value must all match, multiplied

_ENOUGH = MOST_BRANCHES.bit_length()  # so many patterns are always too many
_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_HOLDING_PATTERNS = frozenset(
    {"pattern", "properties", "patternProperties", "additionalProperties", "items", "prefixItems"}
)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        parents = [each for each in level if isinstance(each, dict | list)]
        if not parents:
            return False
        level = [x for each in parents for x in (each.values() if isinstance(each, dict) else each)]
    return True


def check_schemas(schemas: Sequence[Any]) -> None:
    """Raise `ValueError` with the limit that one request's schemas pass."""
    patterns: list[str] = []
    n_key_patterns = 0
    for schema in schemas:
        _require(not is_too_deep(schema), f"it is nested more than {MOST_NESTING} deep")
        is_short = len(json.dumps(schema)) <= MOST_SCHEMA_BYTES
        _require(is_short, f"it is longer than {MOST_SCHEMA_BYTES:,} bytes")
        depths: dict[tuple[int, str], int] = {}  # a path of references meets each at most once
        first, intersections = len(patterns), 0
        for each, depth, base in _objects(schema):
            intersections += _intersections(each)
            if isinstance(reference := each.get("$ref"), str):
                depths[base, reference] = max(depth, depths.get((base, reference), 0))
            if isinstance(pattern := each.get("pattern"), str):
                patterns.append(pattern)
            if isinstance(keys := each.get("patternProperties"), dict):
                patterns += keys
                n_key_patterns += len(keys)
            if isinstance(named := each.get("properties"), dict):
                has_few = len(named) <= MOST_PROPERTIES
                _require(has_few, f"an object has more than {MOST_PROPERTIES:,} properties")
        branches = sorted(map(_branches, set(patterns[first:])), reverse=True)
        _require(
            math.prod(branches[: min(intersections + 1, _ENOUGH)]) <= MOST_BRANCHES,
            "its patterns are too complex in combination, by allOf, $ref, anyOf or oneOf",
        )
        _require(
            sum(depths.values()) <= MOST_REFERENCE_DEPTH,
            f"the depths of its distinct $refs add up to more than {MOST_REFERENCE_DEPTH:,}",
        )
    _require(len(patterns) <= MOST_PATTERNS, f"there are more than {MOST_PATTERNS} patterns")
    has_few = n_key_patterns <= MOST_KEY_PATTERNS
    _require(has_few, f"there are more than {MOST_KEY_PATTERNS} patternProperties")
    are_short = all(len(pattern) <= LONGEST_PATTERN for pattern in patterns)
    _require(are_short, f"a pattern is longer than {LONGEST_PATTERN:,} characters")


def _branches(pattern: str) -> int:
    return max(2, 1 + sum(map(pattern.count, "|?*+{")))


def _intersections(schema: dict[str, Any]) -> int:
    """How many of its parts, beyond the first, may each bring a pattern for the same value."""
    parts = len(_COMBINING & schema.keys()) + bool(_HOLDING_PATTERNS & schema.keys())
    if isinstance(members := schema.get("allOf"), list):
        parts += len(members) - 1
    return max(0, parts - 1)


def _objects(schema: Any) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each with its depth, and the identity of the object that its references are relative to."""
    stack = [(schema, 1, 0)]
    while stack:
        value, depth, base = stack.pop()
        if isinstance(value, dict):
            base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
            yield value, depth, base
            value = list(value.values())
        if isinstance(value, list):
            stack += ((each, depth + 1, base) for each in value)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
