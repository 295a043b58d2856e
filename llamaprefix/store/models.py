"""The key under which a model's state is stored, and the keys of its other settings."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llamaprefix.store import unnoted
from llamaprefix.store.addresses import digest
from llamaprefix.store.index import Index

Facts = dict[str, Any]


@dataclass(frozen=True)
class ModelKey:
    """One set of weights under one set of settings."""

    name: str  # of its file
    files: tuple[bytes, ...]  # the digests of the weights, and of any adapter
    facts: Facts

    @cached_property
    def key(self) -> bytes:
        return digest(self._json.encode(), *self.files)

    @property
    def is_transposed(self) -> bool:
        """Whether its values are stored as plain attention saves them."""
        return not self.facts["flash_attn_type"]

    def with_other_kernel(self) -> ModelKey | None:
        """The key whose state differs only in the order of its values, if it can be converted."""
        if self.facts["deterministic"] or "whole_sequences" in self.facts:
            return None
        return replace(self, facts=self.facts | {"flash_attn_type": int(self.is_transposed)})

    def register(self, index: Index) -> None:
        index.db.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", (self.key, self.name))
        index.note("settings", self.key, self.files[0], self._json)

    def related(self, index: Index) -> set[bytes]:
        """The keys that have objects of the same weights, or of a file of the same name."""
        named = index.db.execute("SELECT model FROM models WHERE name = ?", (self.name,))
        same = index.notes("settings", "weights = ?", self.files[0])
        return {self.key, *(row[0] for row in (*named, *same))} & index.distinct("model")

    def differences(self, index: Index, key: bytes) -> Facts | None:
        """The facts of `key` that aren't ours, or None if they can't be told."""
        theirs = None
        for _, _, noted in index.notes("settings", "model = ?", key):
            with contextlib.suppress(TypeError, ValueError):
                theirs = dict(json.loads(noted))
        if theirs is None:
            guesses = unnoted.usual_variants(self.facts)
            theirs = next((each for each in guesses if replace(self, facts=each).key == key), None)
        if theirs is None:
            return None
        ours = json.loads(self._json)
        return {
            name: theirs.get(name) for name in ours | theirs if ours.get(name) != theirs.get(name)
        }

    @property
    def _json(self) -> str:
        return json.dumps(self.facts, sort_keys=True)
