"""An image in a list of tokens.

An image is a run of ids above any vocabulary's: five that spell its hash, and then one for each of
its cells. So it is matched, forked, swapped and stored like text, and no cell of it can be shared
before the whole hash has matched. It can't be split: nothing resumes from inside it.

The hash takes no position in the engine. Neither do most cells of an M-RoPE image, which has fewer
positions than cells. So after an image, an index into the tokens is not a position.
"""

from __future__ import annotations

import numpy as np

from llamaprefix.core.tokens import Tokens

FIRST_ID = 2**30
_PLACED, LAST_PLACED, _UNPLACED = FIRST_ID, FIRST_ID + 1, FIRST_ID + 2  # cells; the last ends it
_HASH_ID, _HASH_BITS, _HASH_IDS = FIRST_ID + 2**29, 26, 5


def ids_of(digest: bytes, n_cells: int, n_positions: int) -> Tokens:
    number = int.from_bytes(digest)
    words = [_HASH_ID + (number >> n * _HASH_BITS) % 2**_HASH_BITS for n in range(_HASH_IDS)]
    cells = [_UNPLACED] * (n_cells - n_positions) + [_PLACED] * (n_positions - 1)
    return np.array([*words, *cells, LAST_PLACED], np.int32)


def key_at(tokens: Tokens, start: int) -> bytes:
    """What tells the image that starts there from any other."""
    return tokens[start : start + _HASH_IDS].tobytes()


def keys_of(tokens: Tokens) -> list[bytes]:
    """Of each image whose hash is there whole."""
    return [key_at(tokens, start) for start in ranges(tokens) if start + _HASH_IDS <= len(tokens)]


def has_any(tokens: Tokens) -> bool:
    return bool(tokens.max(initial=0) >= FIRST_ID)


def ranges(tokens: Tokens) -> dict[int, int]:
    """Where each image stops, by where it starts. The last may be cut short."""
    if not has_any(tokens):
        return {}
    is_hash = tokens >= _HASH_ID
    starts = np.flatnonzero(is_hash & np.diff(is_hash, prepend=False)).tolist()
    stops = [*(np.flatnonzero(tokens == LAST_PLACED) + 1).tolist(), len(tokens)]
    return dict(zip(starts, stops, strict=False))


def edges(tokens: Tokens) -> list[int]:
    return [edge for pair in ranges(tokens).items() for edge in pair]


def whole(tokens: Tokens, length: int) -> int:
    """`length`, or the start of the image that it would cut."""
    if length <= 0 or tokens[length - 1] < FIRST_ID or tokens[length - 1] == LAST_PLACED:
        return length
    return max(ranges(tokens[:length]))


def position(tokens: Tokens, index: int) -> int:
    return index - int(np.count_nonzero(tokens[:index] > LAST_PLACED))


def n_cells(tokens: Tokens) -> int:
    """What users are told that they count as."""
    return int(np.count_nonzero(tokens < _HASH_ID))


def is_cell(token: int) -> bool:
    return token < _HASH_ID


def as_stock(tokens: Tokens) -> Tokens:
    """As upstream's vision handlers leave `input_ids`: a 0 for each position of an image."""
    if not has_any(tokens):
        return tokens
    return np.where(tokens < FIRST_ID, tokens, 0)[tokens <= LAST_PLACED]
