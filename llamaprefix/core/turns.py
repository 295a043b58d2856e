"""Recognising a returning chat without a session id, even after its state was evicted.

A prompt is the next turn of an earlier one if it starts with it. Only hashes are kept, in a
table of fixed size. A collision can misjudge what to evict, never what to answer.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens

UNSTABLE_TOKENS = 8  # templates may rewrite the end of a prompt once it is history
_SLOTS = 2**16
_ENTRY = np.dtype([("hash", "u8"), ("request", "i8"), ("length", "i4"), ("turns", "i4")])


@dataclass(frozen=True)
class Visit:
    """One request's place in its chat."""

    request: int = 0
    turns: int = 0
    previous: int | None = None  # the number of the chat's request before this one


class TurnCounter:
    def __init__(self) -> None:
        self._table = np.zeros(_SLOTS, _ENTRY)
        self._weights: NDArray[np.uint64] = np.empty(0, np.uint64)
        self._requests = 0

    def visit(self, namespace: str, prompt: Tokens) -> Visit:
        self._requests += 1
        hashes = self._prefix_hashes(namespace, prompt[: max(1, len(prompt) - UNSTABLE_TOKENS)])
        slots = (hashes >> np.uint64(48)).astype(np.intp)
        visit = Visit(self._requests)
        if len(seen := np.flatnonzero(self._table["hash"][slots] == hashes)):
            _, previous, length, turns = self._table[slots[seen[-1]]].item()
            grew = len(prompt) >= length + UNSTABLE_TOKENS
            visit = Visit(self._requests, turns + grew, previous)
        self._table[slots[-1]] = (hashes[-1], visit.request, len(prompt), visit.turns)
        return visit

    def _prefix_hashes(self, namespace: str, tokens: Tokens) -> NDArray[np.uint64]:
        if len(self._weights) < len(tokens):
            self._weights = np.random.PCG64(0).random_raw(2 * len(tokens))
        terms = (tokens + 1).astype(np.uint64) * self._weights[: len(tokens)]
        terms[0:1] += np.uint64(hash(namespace) % 2**64)
        return np.cumsum(terms)
