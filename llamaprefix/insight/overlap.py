"""What two token lists still have in common after they part."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.grams import hashes_of
from llamaprefix.core.tokens import Tokens

GRAM = 12  # shorter repeats are chance, or a template's markup
_SAMPLES = 16
_LEAST_MOVED = 16  # grams
_LONGEST_LABEL = 32  # tokens ahead of a passage, such as its number


@dataclass(frozen=True)
class Overlap:
    """`tokens` of ours are repeats of theirs. `together` moved alike, and start at these two."""

    tokens: int = 0
    together: int = 0
    ours: int = 0
    theirs: int = 0


def likeliest(ours: Tokens, candidates: Iterable[Tokens]) -> Tokens | None:
    """The candidate that has the most of a few samples of `ours`. Of equals, the first."""
    starts = range(0, len(ours) - GRAM + 1, max(GRAM, len(ours) // _SAMPLES))
    samples = [ours[start : start + GRAM].tobytes() for start in starts]
    return max(
        candidates,
        key=lambda theirs: sum(map(theirs.tobytes().__contains__, samples)),
        default=None,
    )


def overlap(ours: Tokens, theirs: Tokens) -> Overlap:
    if min(len(ours), len(theirs)) < GRAM:
        return Overlap()
    grams, their_grams = hashes_of(ours, GRAM), hashes_of(theirs, GRAM)
    known, first_at = np.unique(their_grams, return_index=True)
    nearest = np.searchsorted(known, grams).clip(max=len(known) - 1)
    is_repeat = known[nearest] == grams
    if not len(repeats := np.flatnonzero(is_repeat)):
        return Overlap()
    moves = first_at[nearest[repeats]] - repeats
    distinct, counts = np.unique(moves, return_counts=True)

    def alike(move: int) -> NDArray[np.intp]:
        first, stop = max(0, -move), min(len(grams), len(their_grams) - move)
        return first + np.flatnonzero(grams[first:stop] == their_grams[first + move : stop + move])

    # Text that repeats itself splits the count among many moves, of which the first is right.
    move = max(int(distinct[counts.argmax()]), int(moves[0]), key=lambda each: len(alike(each)))
    moved, covered = alike(move), np.count_nonzero(np.convolve(is_repeat, np.ones(GRAM, np.int8)))
    return Overlap(int(covered), len(moved) + GRAM - 1, int(moved[0]), int(moved[0]) + move)


def is_reordered(ours: Tokens, theirs: Tokens) -> bool:
    """Whether one stretch comes before another in ours, and after it in theirs.

    One of the two must open with text that the other has, or it was not the order that parted them.
    """
    if min(len(ours), len(theirs)) < GRAM:
        return False
    once = []
    for tokens in (ours, theirs):  # what a text repeats has no one place
        grams, places, counts = np.unique(
            hashes_of(tokens, GRAM), return_index=True, return_counts=True
        )
        once.append((grams[counts == 1], places[counts == 1]))
    (our_grams, our_places), (their_grams, their_places) = once
    _, in_ours, in_theirs = np.intersect1d(our_grams, their_grams, return_indices=True)
    if not (np.minimum(our_places[in_ours], their_places[in_theirs]) <= _LONGEST_LABEL).any():
        return False
    places = their_places[in_theirs][np.argsort(our_places[in_ours])]
    overtaken = np.count_nonzero(places < np.maximum.accumulate(places))
    overtaking = np.count_nonzero(places[::-1] > np.minimum.accumulate(places[::-1]))
    return bool(min(overtaken, overtaking) >= _LEAST_MOVED)
