"""Reading a store that has objects without notes, as the first release wrote them.

Such a store doesn't say under which settings a key was made, nor whose a scope is. Both are hashes,
so they are found by hashing what they might be.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from llamaprefix.engine.identity import KEY_TYPES, STATE_VERSION
from llamaprefix.engine.upstream import TESTED
from llamaprefix.store.addresses import scope_of
from llamaprefix.store.index import Index

_USUAL: dict[str, Any] = {
    "flash_attn_type": (0, 1),
    "type_k": KEY_TYPES,
    "type_v": KEY_TYPES,
    "engine": [[release, STATE_VERSION, sys.byteorder] for release in TESTED],
}


def usual_variants(facts: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The facts under each combination of the settings that people usually change."""
    for values in itertools.product(*_USUAL.values()):
        yield {**facts, **dict(zip(_USUAL, values, strict=True))}


def possible_scopes(index: Index, namespace: str) -> set[bytes]:
    """The scope that the namespace would have under each model. None of them has a graft."""
    return {scope_of(model, namespace) for model in index.distinct("model")}


def unowned(index: Index) -> set[bytes]:
    """The scopes that have objects, but no note of their owner."""
    return index.distinct("scope") - {row[0] for row in index.notes("scopes")}
