"""Editing one sequence's saved state in its bytes, without a model. layout.py has the format."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.span import Blob
from llamaprefix.engine.layout import CELL_EXTRA_BYTES, HEADER_BYTES
from llamaprefix.errors import StateError

_CELL_BYTES = 12  # its position, a count of 1, and its sequence
_ROTATION_BYTES = (8, 0)  # that follow the count of layers; none before 0.3.38
_BY_CELL = struct.Struct("=iQ")  # before a layer's keys or values: their type, and a cell's bytes
_BY_DIMENSION = struct.Struct("=iII")  # or, if transposed: the type, its bytes, and the dimensions
_PLAIN_TYPES: dict[int, Any] = {0: np.uint32, 1: np.uint16, 30: np.uint16}  # F32, F16 and BF16
_MOST_LAYERS = 1024  # more than llama.cpp allows
_STRIPE = 64  # rows that are transposed at a time, so that they stay in the CPU's cache


class Layer(NamedTuple):
    kind: int  # ggml's type
    rows: NDArray[Any]  # one for each cell, however they lie in the blob


@dataclass(frozen=True)
class Section:
    """The cells of one attention cache. A model has one, and another for a window or an indexer."""

    cells: Blob  # a row for each
    keys: list[Layer]
    values: list[Layer]
    rotations: Blob

    @property
    def positions(self) -> NDArray[np.int32]:
        return self.cells[:, :4].copy().view(np.int32).ravel()

    def only(self, kept: NDArray[np.intp]) -> Section | None:
        """The cells with those indices, or None if there are none."""

        def cut(layers: list[Layer]) -> list[Layer]:
            return [Layer(kind, rows[kept]) for kind, rows in layers]

        section = Section(self.cells[kept], cut(self.keys), cut(self.values), self.rotations)
        return section if len(kept) else None


@dataclass(frozen=True)
class SavedState:
    """A block, a checkpoint or a whole sequence, as views of its blob.

    Flash attention saves a cell's values together, and plain attention a dimension's: those are
    *transposed*. Nothing else differs between the two, so `to_blob` can write either.
    """

    header: Blob
    sections: list[Section | None]  # None for one without cells
    recurrent: Blob
    is_transposed: bool

    @classmethod
    def read(cls, blob: Blob, streams: int = 1) -> SavedState:
        """`streams` is the count in the context that saved it. An unknown layout raises."""
        # Nothing says which of these a blob has, but only one reading fits its sizes.
        # M-RoPE's goes first: its extra numbers can pass for a cell and a header.
        readings = itertools.product((CELL_EXTRA_BYTES, 0), _ROTATION_BYTES, _HAS_VALUES)
        for extra, rotation_bytes, has_values in readings:
            with contextlib.suppress(struct.error, ValueError):
                return _Reader(blob, streams, _CELL_BYTES + extra, rotation_bytes).read(has_values)
        raise StateError("the saved state has an unknown layout")

    def to_blob(self, *, is_transposed: bool, streams: int = 1) -> Blob:
        return _written([self], is_transposed, streams)


_HAS_VALUES = list(itertools.product((True, False), repeat=2))  # for each section with cells


def for_kernel(blob: Blob, *, is_transposed: bool) -> Blob:
    """A block or checkpoint as that attention kernel saves it."""
    return SavedState.read(blob).to_blob(is_transposed=is_transposed) if len(blob) else blob


def first_cells(block: Blob, count: int, total: int) -> Blob:
    """A copy of a block of `total` tokens that has only the first `count`. An image raises."""
    if not len(block):  # a recurrent model's
        return block
    state = SavedState.read(block)
    found = [section.positions for section in state.sections if section]
    is_text = all(len(each) == total and (np.diff(np.sort(each)) == 1).all() for each in found)
    if not (found and is_text) or state.recurrent[:4].any():
        raise StateError("the saved block has other state than that of its tokens")
    sections = [each and each.only(np.argsort(each.positions)[:count]) for each in state.sections]
    return replace(state, sections=sections).to_blob(is_transposed=state.is_transposed)


def joined(blocks: Sequence[tuple[Blob, int]]) -> Blob:
    """One block that has, of each of them, the cells below the position that goes with it."""

    def below(section: Section, stop: int) -> Section | None:
        is_kept = section.positions < stop
        return section if is_kept.all() else section.only(np.flatnonzero(is_kept))

    states = []
    for block, stop in blocks:
        state = SavedState.read(block)
        states.append(replace(state, sections=[s and below(s, stop) for s in state.sections]))
    try:
        return _written(states, states[0].is_transposed, streams=1)
    except ValueError as error:
        raise StateError("the saved blocks are not of one shape") from error


class _Reader:
    """Reads a blob from its start. Where the sizes don't fit, it raises `ValueError`."""

    def __init__(self, blob: Blob, streams: int, cell_bytes: int, rotation_bytes: int) -> None:
        self._rest = blob
        self._streams = streams
        self._cell_bytes = cell_bytes
        self._rotation_bytes = rotation_bytes
        self._is_transposed = False

    def read(self, has_values: tuple[bool, ...]) -> SavedState:
        header, unused = self._take(HEADER_BYTES), list(has_values)
        sections: list[Section | None] = []
        while not self._is_past_attention():
            if self._number() != self._streams or not unused:
                raise ValueError("not a section")
            section = None
            for _ in range(self._streams):
                if count := self._number():
                    section = self._section(count, has_values=unused.pop(0))
            sections.append(section)
        return SavedState(header, sections, self._rest, self._is_transposed)

    def _is_past_attention(self) -> bool:
        """At the end, or where a recurrent state opens: no cell or one, a zero, and its layers.

        That count tells it from keys that are all zero, where a wrong reading may have got to.
        """
        match self._rest[:20].copy().view(np.uint32).tolist():
            case [0, 0, n_layers, *_] | [1, _, 0, 0, n_layers]:
                return bool(0 < n_layers <= _MOST_LAYERS)
        return not len(self._rest)

    def _section(self, count: int, *, has_values: bool) -> Section:
        cells = self._take(count * self._cell_bytes).reshape(count, -1)
        is_transposed, n_layers = self._number(), self._number()
        if (cells[:, 4:8].copy().view(np.uint32) != 1).any() or is_transposed > 1:
            raise ValueError("not the cells of one sequence")
        self._is_transposed = bool(is_transposed)
        rotations = self._take(self._rotation_bytes)
        keys = [self._by_cell(count) for _ in range(n_layers)]
        read_values = self._by_dimension if is_transposed else self._by_cell
        values = [read_values(count) for _ in range(n_layers * has_values)]
        return Section(cells, keys, values, rotations)

    def _by_cell(self, count: int) -> Layer:
        kind, size = _BY_CELL.unpack(self._take(_BY_CELL.size).tobytes())
        return Layer(kind, self._numbers(kind, count * size).reshape(count, -1))

    def _by_dimension(self, count: int) -> Layer:
        kind, size, width = _BY_DIMENSION.unpack(self._take(_BY_DIMENSION.size).tobytes())
        return Layer(kind, self._numbers(kind, count * size * width).reshape(width, count).T)

    def _numbers(self, kind: int, size: int) -> NDArray[Any]:
        if not size:
            raise ValueError("a layer has no state")
        return np.frombuffer(self._take(size), _PLAIN_TYPES.get(kind, np.uint8))

    def _number(self) -> int:
        return int(struct.unpack("=I", self._take(4).tobytes())[0])

    def _take(self, size: int) -> Blob:
        if size > len(self._rest):
            raise ValueError("the blob is shorter")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def _written(states: list[SavedState], is_transposed: bool, streams: int) -> Blob:
    """The cells of all of them, with the first one's header and recurrent state."""
    parts: list[bytes | NDArray[Any]] = [states[0].header]
    for each in zip(*(state.sections for state in states), strict=True):
        sections = [section for section in each if section]
        count = sum(len(section.cells) for section in sections)
        parts.append(struct.pack(f"={1 + streams}I", streams, *[0] * (streams - 1), count))
        parts += _section_parts(sections, is_transposed) if sections else ()
    return _concatenated([*parts, states[0].recurrent])


def _section_parts(sections: list[Section], is_transposed: bool) -> Iterator[bytes | NDArray[Any]]:
    first = sections[0]
    yield from (section.cells for section in sections)
    yield from (struct.pack("=II", is_transposed, len(first.keys)), first.rotations)
    layers = zip(*([*section.keys, *section.values] for section in sections), strict=True)
    for number, same in enumerate(layers):
        (kind, rows), pieces = same[0], [layer.rows for layer in same]
        if any(layer.kind != kind or layer.rows.shape[1] != rows.shape[1] for layer in same):
            raise ValueError("not the same layer")
        if is_transposed and number >= len(first.keys):
            yield _BY_DIMENSION.pack(kind, rows.itemsize, rows.shape[1])
            yield np.hstack([each.T for each in pieces]) if len(pieces) > 1 else rows.T
        else:
            yield from (_BY_CELL.pack(kind, rows[0].nbytes), *pieces)


def _concatenated(parts: list[bytes | NDArray[Any]]) -> Blob:
    arrays = [np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part for part in parts]
    blob, start = np.empty(sum(array.nbytes for array in arrays), np.uint8), 0
    for array in arrays:
        place = blob[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        if array.flags.c_contiguous:
            place[:] = array
        else:
            for at in range(0, array.shape[1], _STRIPE):
                place[:, at : at + _STRIPE] = array[:, at : at + _STRIPE]
        start += array.nbytes
    return blob
