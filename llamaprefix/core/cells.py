"""The shadow table: which token sits in every cell of the engine's pool.

A sequence holds tokens [0, length) with no gap, and `position` says where images put them.
A cell is free when no sequence holds it. Like the engine, the table fills the lowest free cell
first, so `extent` follows the engine's.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.images import FIRST_ID, LAST_PLACED
from llamaprefix.core.tokens import Tokens
from llamaprefix.report import Cell

MAX_SEQUENCES = 63  # a cell's sequences are the bits of one int64


class CellTable:
    """Our copy of llama.cpp's cell table, with the token that it leaves out. It has no policy.

    Only `CacheState` changes it, by the method that has the name of the call which it mirrors.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._token = np.zeros(capacity, np.int32)
        self._position = np.zeros(capacity, np.int32)
        self._sequences = np.zeros(capacity, np.int64)
        self._cells_of: dict[int, list[int]] = {}  # in position order
        self._unplaced: dict[int, list[int]] = {}  # the indices of ids that take no position
        self._head = 0  # every cell below it is used

    def length(self, seq: int) -> int:
        return len(self._cells_of.get(seq, ()))

    def tokens(self, seq: int) -> Tokens:
        return self._token[self._cells_of.get(seq, [])]

    def position(self, seq: int, index: int) -> int:
        """The engine's position for that index into the tokens of `seq`."""
        unplaced = self._unplaced.get(seq)
        return index - bisect.bisect_left(unplaced, index) if unplaced else index

    def ends_at(self, seq: int, end: int) -> bool:
        """Whether `seq` could end there in the engine. An image's cells may share a position."""
        cells = self._cells_of.get(seq, [])
        if not self._unplaced.get(seq):
            return end == len(cells)
        expected = self.position(seq, len(cells))
        return end == expected or (end < expected and self._token.item(cells[-1]) >= FIRST_ID)

    def extent(self, seq: int, length: int) -> int:
        """One more than the highest cell among the first `length` of `seq`."""
        return max(self._cells_of.get(seq, [])[:length], default=-1) + 1

    def count(self, whole: Iterable[int], seq: int | None = None, length: int = 0) -> int:
        """The cells that the sequences `whole` and the first `length` of `seq` use together."""
        mask = sum(1 << other for other in whole)
        if not mask:
            return length
        held = self._sequences & mask != 0
        if seq is not None:
            held[self._cells_of[seq][:length]] = True
        return int(np.count_nonzero(held))

    def is_shared(self, seq: int, start: int) -> bool:
        """Whether another sequence holds any cell of `seq` from position `start` on."""
        return bool((self._sequences[self._cells_of[seq][start:]] != 1 << seq).any())

    def cells(self) -> Iterator[Cell]:
        for index in np.flatnonzero(self._sequences).tolist():
            mask = int(self._sequences[index])
            members = frozenset(seq for seq in range(mask.bit_length()) if mask >> seq & 1)
            yield Cell(int(self._token[index]), int(self._position[index]), members)

    def append(self, seq: int, tokens: Tokens) -> None:
        """Give `seq` new cells at its end. There must be room."""
        count = len(tokens)
        assert 0 < count <= self.capacity - self.used
        cells, head = self._cells_of.setdefault(seq, []), self._head
        if (tokens[0] if count == 1 else tokens.max()) > LAST_PLACED:
            unplaced = len(cells) + np.flatnonzero(tokens > LAST_PLACED)
            self._unplaced.setdefault(seq, []).extend(unplaced.tolist())
        if count == 1 and not self._sequences.item(head):  # most generated tokens, and far quicker
            self._token[head], self._position[head] = tokens[0], len(cells)
            self._sequences[head] = 1 << seq
            cells.append(head)
            self.used, self._head = self.used + 1, head + 1
            return
        free: slice | NDArray[np.intp] = slice(head, head + count)
        numbers: Iterable[int] = range(head, head + count)
        if np.count_nonzero(self._sequences[free]):  # there are holes to fill
            free = head + np.flatnonzero(self._sequences[head:] == 0)[:count]
            numbers = free.tolist()
        self._token[free] = tokens
        self._position[free] = range(len(cells), len(cells) + count)
        self._sequences[free] = 1 << seq
        cells += numbers
        self.used += count
        self._head = cells[-1] + 1

    def seq_cp(self, source: int, target: int, length: int) -> None:
        """Let the empty sequence `target` hold the first `length` cells of `source` too."""
        assert self.length(target) == 0 and length <= self.length(source)
        cells = self._cells_of[target] = self._cells_of[source][:length]
        self._sequences[cells] |= 1 << target
        self._unplaced[target] = [at for at in self._unplaced.get(source, ()) if at < length]

    def seq_rm(self, seq: int, length: int) -> None:
        """Keep the first `length` cells of `seq`."""
        self._release(seq, length)
        self._unplaced[seq] = [at for at in self._unplaced.get(seq, ()) if at < length]

    def repack(self, starts: dict[int, int]) -> None:
        """Move each of those sequences, from its start on, to the lowest free cells."""
        tails = {seq: self.tokens(seq)[start:] for seq, start in starts.items()}
        for seq, start in starts.items():
            self.seq_rm(seq, start)
        for seq, tokens in tails.items():
            self.append(seq, tokens)

    def is_sound(self) -> bool:
        """Whether the arrays agree with the counts and lists that are derived from them."""
        masks = np.zeros_like(self._sequences)
        for seq, cells in self._cells_of.items():
            masks[cells] |= 1 << seq
            if not np.array_equal(self._position[cells], np.arange(len(cells))):
                return False
        return bool(
            np.array_equal(masks, self._sequences)
            and self.used == np.count_nonzero(masks)
            and masks[: self._head].all()
        )

    def _release(self, seq: int, start: int) -> None:
        if start >= self.length(seq):
            return
        cells = np.array(self._cells_of[seq][start:])
        del self._cells_of[seq][start:]
        self._sequences[cells] &= ~(1 << seq)
        freed = cells[self._sequences[cells] == 0]
        self.used -= len(freed)
        self._head = int(freed.min(initial=self._head))
