"""Finding text by the hashes of its n-grams."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens

T = TypeVar("T")
Hashes = NDArray[np.uint64]

GRAM = 16  # tokens
_MIX = 0x9E3779B97F4A7C15
_MOST_GRAMS = 2**17  # in an index; they cover two million tokens


def hashes_of(tokens: Tokens, size: int = GRAM) -> Hashes:
    """Of the gram that starts at each position."""
    hashes, width = tokens.astype(np.uint64), 1
    while step := min(width, size - width):  # the last two halves may overlap
        hashes = hashes[:-step] * np.uint64(pow(_MIX, width, 2**64)) + hashes[step:]
        width += step
    return hashes


class GramIndex(Generic[T]):
    """Says in which texts a prompt's grams were last seen, in time that goes by the prompt alone.

    It keeps one gram in every `GRAM` tokens, so it finds any run of twice that length. It holds
    no tokens, and its answers are hints: the caller compares the texts themselves.
    """

    def __init__(self) -> None:
        self._texts: OrderedDict[int, T] = OrderedDict()

    def add(self, scope: Hashable, tokens: Tokens, text: T) -> None:
        for key in _keys(scope, hashes_of(tokens)[::GRAM]):
            self._texts[key] = text
            self._texts.move_to_end(key)
        while len(self._texts) > _MOST_GRAMS:
            self._texts.popitem(last=False)

    def find(self, scope: Hashable, tokens: Tokens) -> list[T]:
        """A text for each gram that is known, in the order of `tokens`."""
        found = map(self._texts.get, _keys(scope, hashes_of(tokens)))
        return [text for text in found if text is not None]


def _keys(scope: Hashable, hashes: Hashes) -> list[int]:
    keys: list[int] = (hashes ^ np.uint64(hash(scope) % 2**64)).tolist()
    return keys
