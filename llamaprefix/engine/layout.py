"""What we assume about the bytes of llama.cpp's saved state.

A sequence's state is a header, then one or two attention sections, then its *partial* section: the
window or the recurrent state, which is all that `PARTIAL_ONLY` saves. A block is such a state
with the partial section emptied. A checkpoint is a `PARTIAL_ONLY` state.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from llamaprefix.core.memory import Memory
from llamaprefix.core.span import Blob
from llamaprefix.errors import StateError

HEADER_BYTES = 8  # a magic number and a sequence id
_NO_CELLS = struct.pack("=II", 1, 0)  # a section of one stream without cells
_CELL = struct.Struct("=iIi")  # its position, a count of 1, and its sequence
_DATA = struct.Struct("=IIII")  # whether values are transposed, the layers, and two rotations
_BY_CELL = struct.Struct("=iQ")  # before a layer's keys or values: their type, and a cell's bytes
_BY_DIMENSION = struct.Struct("=iII")  # or, if transposed: the type, its bytes, and the dimensions
_MOST_SEQUENCES = 256
_MOST_EMPTY_BYTES = 8192  # an empty recurrent section still has a header for each layer
_CELL_EXTRA_BYTES = 12  # the 2-D position and token that M-RoPE models keep for each cell


def is_layout_of(memory: Memory, empty: bytes, empty_partial: bytes) -> bool:
    """Whether an empty sequence saves as we expect of that kind of memory."""
    whole, partial = empty[HEADER_BYTES:], empty_partial[HEADER_BYTES:]
    if not memory.needs_checkpoints:  # before 0.3.38, a plain cache ignores PARTIAL_ONLY
        return whole in (_NO_CELLS, 2 * _NO_CELLS) and partial in (b"", whole)
    attention = whole.removesuffix(partial)
    if not (partial and whole.endswith(partial)):
        return False
    if not memory.rewinds:
        return attention == (_NO_CELLS if memory.has_cells else b"")
    return attention in (b"", _NO_CELLS, 2 * _NO_CELLS) and partial == _NO_CELLS


def has_indexer(empty: bytes) -> bool:
    """Of a dense model: whether a second section of keys picks the cells to attend to."""
    return len(empty) > HEADER_BYTES + len(_NO_CELLS)


def attention_cells(state: Blob) -> list[tuple[int, frozenset[int]]]:
    """The position and sequences of each cell in the state of all sequences (id -1)."""
    # Nothing says whether cells have the extra field, but only one reading gives valid cells.
    for extra in (0, _CELL_EXTRA_BYTES):
        with contextlib.suppress(struct.error, ValueError):
            return list(_read_cells(state, extra))
    raise StateError("the engine's cell table has an unknown layout")


def _read_cells(state: Blob, extra: int) -> Iterator[tuple[int, frozenset[int]]]:
    _, count = struct.unpack_from("=II", state.data, HEADER_BYTES)
    offset = HEADER_BYTES + len(_NO_CELLS)
    for _ in range(count):
        position, n_seqs = struct.unpack_from("=iI", state.data, offset)
        if not 0 < n_seqs <= _MOST_SEQUENCES:
            raise ValueError("not a cell")
        seqs = struct.unpack_from(f"={n_seqs}I", state.data, offset + 8 + extra)
        if list(seqs) != sorted(set(seqs)) or seqs[-1] >= _MOST_SEQUENCES:
            raise ValueError("not a list of sequences")
        yield position, frozenset(seqs)
        offset += 8 + extra + 4 * n_seqs
    if count and struct.unpack_from("=I", state.data, offset)[0] > 1:
        raise ValueError("not the flag that the keys and values start with")


def transpose_values(block: Blob) -> None:
    """Turn a dense model's block, in place, into what the other attention kernel saves.

    Flash attention keeps a cell's values together, and plain attention a dimension's. The values
    must be F16. It raises `StateError` on any other layout, which may leave the block half changed.
    """
    try:
        _, count = struct.unpack_from("=II", block.data, HEADER_BYTES)
        offset = HEADER_BYTES + len(_NO_CELLS) + count * _CELL.size
        was_transposed, layers, *rotations = _DATA.unpack_from(block.data, offset)
        _DATA.pack_into(block.data, offset, not was_transposed, layers, *rotations)
        offset += _DATA.size
        for _ in range(layers):
            offset += _BY_CELL.size + count * _BY_CELL.unpack_from(block.data, offset)[1]
        for _ in range(layers):
            if was_transposed:
                kind, _, width = _BY_DIMENSION.unpack_from(block.data, offset)
                _BY_CELL.pack_into(block.data, offset, kind, 2 * width)
            else:
                kind, row_bytes = _BY_CELL.unpack_from(block.data, offset)
                _BY_DIMENSION.pack_into(block.data, offset, kind, 2, width := row_bytes // 2)
            start, offset = offset + _BY_CELL.size, offset + _BY_CELL.size + 2 * width * count
            values = block[start:offset].view(np.uint16)
            values[:] = values.reshape(
                (width, count) if was_transposed else (count, width)
            ).T.ravel()
        if offset != len(block):
            raise ValueError("more follows the values")
    except (struct.error, ValueError, OverflowError) as error:
        raise StateError("the saved values have an unknown layout") from error


def first_cells(block: Blob, count: int, total: int) -> Blob:
    """A copy of a block of `total` tokens of text that has only the first `count`.

    It needs no model. It raises `StateError` on an image, and on a layout that it doesn't know.
    """
    if not len(block):  # a recurrent model's
        return block
    # Nothing says which of these a block has, but only one reading fits its sizes.
    for extra, data_bytes in itertools.product((0, _CELL_EXTRA_BYTES), (_DATA.size, 8)):
        for has_values in itertools.product((True, False), repeat=2):
            with contextlib.suppress(struct.error, ValueError):
                reader = _BlockReader(block, total, extra, data_bytes)
                return np.concatenate(list(reader.first_cells(count, has_values)))
    raise StateError("the saved block has an unknown layout")


class _BlockReader:
    """Reads a block's attention sections in turn. Where they don't fit, it raises `ValueError`."""

    def __init__(self, block: Blob, total: int, extra: int, data_bytes: int) -> None:
        self._rest = block
        self._total = total
        self._cell_bytes = _CELL.size + extra
        self._data_bytes = data_bytes

    def first_cells(self, count: int, has_values: Iterable[bool]) -> Iterator[Blob]:
        yield self._take(HEADER_BYTES)
        opening = struct.pack("=II", 1, self._total)
        if self._rest[: len(opening)].tobytes() != opening:
            raise ValueError("it has other cells than tokens")
        for each in has_values:
            if self._rest[: len(opening)].tobytes() == opening:
                self._take(len(opening))
                yield np.frombuffer(struct.pack("=II", 1, count), np.uint8)
                yield from self._section(count, has_values=each)
        is_empty = self._rest[:8].tobytes().startswith((_NO_CELLS, bytes(4))) or not len(self._rest)
        if not is_empty or len(self._rest) > _MOST_EMPTY_BYTES:
            raise ValueError("more follows than empty sections")
        yield self._rest

    def _section(self, count: int, *, has_values: bool) -> Iterator[Blob]:
        cells = self._take(self._total * self._cell_bytes).reshape(self._total, -1)
        positions, n_seqs = cells[:, :8].copy().view(np.int32).T
        if (n_seqs != 1).any() or (np.diff(np.sort(positions)) != 1).any():
            raise ValueError("not the cells of one text")
        kept = np.argsort(positions)[:count]
        yield cells[kept].ravel()
        yield (data := self._take(self._data_bytes))
        is_transposed, layers = struct.unpack_from("=II", data.tobytes())
        for layer in range(layers * (1 + has_values)):
            yield (head := self._take(_BY_CELL.size))
            if is_transposed and layer >= layers:
                _, size, rows = _BY_DIMENSION.unpack(head.tobytes())
            else:
                size, rows = _BY_CELL.unpack(head.tobytes())[1], 1
            values = self._take(rows * self._total * size)
            yield values.reshape(rows, self._total, size)[:, kept].ravel()

    def _take(self, size: int) -> Blob:
        if not 0 < size <= len(self._rest):
            raise ValueError("the block is shorter")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def check_context_state(state: bytes, size: int, architecture: str) -> None:
    """Refuse a whole-context state that isn't ours before llama.cpp allocates by its word."""
    name = architecture.encode()
    if size != len(state):
        raise StateError(f"the state is truncated: it has {len(state)} of {size} bytes")
    if not state.startswith(struct.pack("=I", len(name)) + name):
        raise StateError(f"the state was not saved from a {architecture} model")
