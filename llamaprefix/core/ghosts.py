"""Recognising what comes back without a session id, even after its state was evicted.

A prompt leaves a *ghost entry* at the end of each full page and one at its own end. A prompt that
has another's end entry is its next turn. Only hashes are kept, in a table of fixed size. A
collision can misjudge what to evict, never what to answer.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.core.tokens import Tokens

UNSTABLE_TOKENS = 8  # templates may rewrite the end of a prompt once it is history

# A ghost entry's *group* is a level, for how often its chat came back, and a sort. The first sorts
# are for a chat's own pages, by how many the prompt added, in powers of four.
LEVELS, SORTS = 5, 7
ENDING, SHARED = 5, 6  # what follows the last full page; a page that other chats have too
_BACK = LEVELS * SORTS  # in place of a group, once an end entry has come back
_LEVEL_OF = np.array([0, 1, 2, 3, 3, 4], np.uint8)
_MOST_COUNT = len(_LEVEL_OF) - 1

_SLOT_BITS = 18
_GHOST = np.dtype(
    [("hash", "u8"), ("request", "i8"), ("length", "i4")]
    + [(name, "u1") for name in ("group", "count", "turns", "is_last", "stored")]
)
Ghosts = NDArray[Any]


@dataclass(frozen=True)
class Access:
    """One request's place in its chat."""

    request: int = 0
    turns: int = 0
    previous: int | None = None  # the number of the chat's request before this one
    groups: bytes = bytes([ENDING])  # of each full page, and of the rest
    seen: int = 0  # how much of the prompt was seen before
    seen_at: int = 0  # in which request, if that one was stored

    def group_at(self, end: int) -> int:
        return self.groups[min((end - 1) // BLOCK_TOKENS, len(self.groups) - 1)]


class Recognised(NamedTuple):
    access: Access
    ghosts: Ghosts  # that the prompt would leave
    pages: Ghosts  # that it has found
    ended: Ghosts  # the end entry that it has found, if any


class GhostTable:
    def __init__(self) -> None:
        self.requests = 0
        self._table = np.zeros(2**_SLOT_BITS, _GHOST)
        self._weights: NDArray[np.uint64] = np.empty(0, np.uint64)

    def access(
        self, namespace: str, prompt: Tokens, stored: bool = True, least_turns: int = 0
    ) -> tuple[Access, Ghosts]:
        """Also returns the ghosts that the prompt came back to, as they were."""
        access, ghosts, pages, ended = self.recognise(namespace, prompt, least_turns)
        self.requests = access.request
        ghosts["stored"] = stored
        self._table["group"][_slots(ended["hash"])] = _BACK  # it stays, for a regenerated turn
        self._table[_slots(ghosts["hash"])] = ghosts
        return access, np.concatenate([pages, ended[ended["group"] != _BACK]])

    def recognise(self, namespace: str, prompt: Tokens, least_turns: int = 0) -> Recognised:
        request = self.requests + 1
        length = max(1, len(prompt) - UNSTABLE_TOKENS)
        terms, full = self._terms(namespace, prompt), len(prompt) // BLOCK_TOKENS
        hashes = terms[: full * BLOCK_TOKENS].reshape(full, BLOCK_TOKENS).sum(axis=1).cumsum()
        pages, is_seen = self._look_up(hashes)
        seen = int(np.flatnonzero(is_seen).max(initial=-1)) + 1

        # An earlier prompt can end only about where the pages that were seen do.
        start = max(0, seen - 1) * BLOCK_TOKENS
        near = terms[start : min(length, (seen + 1) * BLOCK_TOKENS)].cumsum()
        ends, is_end = self._look_up(~(near + terms[:start].sum()))
        ended = ends[is_end][-1:]
        turns, previous = least_turns, None
        if len(ended):
            previous, grew = int(ended["request"][0]), len(prompt) - int(ended["length"][0])
            turns = min(_MOST_COUNT, int(ended["turns"][0]) + (grew >= UNSTABLE_TOKENS))
        level = turns
        if seen and (last := pages[seen - 1])["is_last"] and last["count"] < 3:
            level = max(level, min(_MOST_COUNT, int(last["turns"]) + 1))  # it changed its end

        ghosts = np.zeros(full + 1, _GHOST)
        counts = np.minimum(pages["count"] + 1, _MOST_COUNT) * is_seen
        own = _LEVEL_OF[level] * SORTS + min(ENDING - 1, ((full - seen).bit_length() + 1) // 2)
        ghosts["hash"][:full], ghosts["count"][:full], ghosts["turns"] = hashes, counts, level
        ghosts["group"][:full] = np.where(counts > level, _LEVEL_OF[counts] * SORTS + SHARED, own)
        ghosts["request"], ghosts["is_last"][full - 1 : full] = request, True
        group = _LEVEL_OF[turns] * SORTS + ENDING
        ghosts[-1] = (~terms[:length].sum(), request, len(prompt), group, 0, turns, False, True)

        access = Access(request, turns, previous, ghosts["group"].tobytes())
        reach = start + int(np.flatnonzero(is_end).max(initial=-1 - start)) + 1
        if reach or seen:
            ghost = ended[0] if reach > seen * BLOCK_TOKENS else pages[seen - 1]
            seen_at = int(ghost["request"] * ghost["stored"])
            access = replace(access, seen=max(reach, seen * BLOCK_TOKENS), seen_at=seen_at)
        return Recognised(access, ghosts, pages[is_seen], ended)

    def _look_up(self, hashes: NDArray[np.uint64]) -> tuple[Ghosts, NDArray[np.bool_]]:
        ghosts = self._table.take(_slots(hashes))
        return ghosts, ghosts["hash"] == hashes

    def _terms(self, namespace: str, tokens: Tokens) -> NDArray[np.uint64]:
        """The hash of a prefix is the sum of its terms."""
        if len(self._weights) < len(tokens):
            self._weights = np.random.PCG64(0).random_raw(2 * len(tokens))
        terms = (tokens + 1).astype(np.uint64)
        terms *= self._weights[: len(tokens)]
        terms[0:1] += np.uint64(hash(namespace) % 2**64)
        return terms


def _slots(hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (hashes >> np.uint64(64 - _SLOT_BITS)).astype(np.intp)
