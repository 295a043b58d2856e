"""Moving saved state to other positions, in its bytes.

RoPE turns each pair of a key's dimensions by an angle in proportion to the position, so moving a
key is one more turn. A token that is decoded alone attends only to itself, so its keys at two
positions differ by that turn alone. The angles are measured that way, whatever the model's kind of
RoPE, base or scaling, and are then proved on other tokens.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.span import BLOCK_TOKENS, Blob
from llamaprefix.engine.batch import pointer
from llamaprefix.engine.saved import Layer, SavedState, Section
from llamaprefix.engine.upstream import ggml
from llamaprefix.errors import StateError

Floats = NDArray[np.float32]

_TOLERANCE = 0.03  # of a layer's keys, as a share of their size
_FLOATS = {0: "fp32", 1: "fp16", 30: "bf16"}  # by ggml's type


class Pairing(NamedTuple):
    """Which dimensions of a key turn together."""

    head: int
    start: int  # of the turned dimensions, in a head
    width: int
    is_by_halves: bool  # else neighbours make a pair

    def pairs(self, size: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The first and the second of each pair, by head, as indices into a row of that size."""
        turned = np.arange(size).reshape(-1, self.head)[:, self.start : self.start + self.width]
        if self.is_by_halves:
            return turned[:, : self.width // 2], turned[:, self.width // 2 :]
        return turned[:, 0::2], turned[:, 1::2]


class Turn(NamedTuple):
    """What one position does to one layer's keys, for each of their dimensions."""

    partners: NDArray[np.intp]
    angles: NDArray[np.float64]  # the two of a pair have opposite signs

    @classmethod
    def fitted(cls, pairing: Pairing, keys: dict[int, Floats]) -> Turn:
        """To the same tokens' keys by position. Each position refines what the last one gave."""
        size = keys[0].shape[1]
        x, y = pairing.pairs(size)
        at = {position: each[:, x] + 1j * each[:, y] for position, each in keys.items()}
        angles = np.zeros(pairing.width // 2)
        for position in sorted(keys)[1:]:
            rest = (at[position] * at[0].conj()).sum(axis=(0, 1)) * np.exp(-1j * angles * position)
            angles += np.angle(rest) / position
        turn = cls(np.arange(size), np.zeros(size))
        turn.partners[x], turn.partners[y] = y, x
        turn.angles[x], turn.angles[y] = -angles, angles
        return turn

    def apply(self, keys: Floats, by: int) -> Floats:
        """In place."""
        partners = keys.take(self.partners, axis=1, mode="clip")  # which spares a check of bounds
        partners *= np.sin(self.angles * by).astype(np.float32)
        keys *= np.cos(self.angles * by).astype(np.float32)
        keys += partners
        return keys


class _SectionTurn(NamedTuple):
    layers: list[Turn]
    positions: NDArray[np.bool_]  # which of a cell's numbers are; M-RoPE has three

    def apply(self, section: Section, by: int) -> Section:
        cells = section.cells.copy()
        cells.view(np.int32)[:, self.positions] += by
        layers = zip(section.keys, self.layers, strict=True)
        keys = [_like(layer, turn.apply(_floats(layer), by)) for layer, turn in layers]
        return replace(section, cells=cells, keys=keys)


class Sample(NamedTuple):
    """The state of a few tokens that were decoded with nothing before them."""

    block: Blob
    checkpoint: Blob | None

    def sections(self) -> list[Section]:
        blobs = (blob for blob in self if blob is not None)
        return [section for blob in blobs for section in SavedState.read(blob).sections if section]

    def is_like(self, other: Sample) -> bool:
        """Quantised values are left to the proof by logits."""
        for ours, theirs in zip(self.sections(), other.sections(), strict=True):
            layers = zip(ours.keys + ours.values, theirs.keys + theirs.values, strict=True)
            errors = (_difference(_floats(a), _floats(b)) for a, b in layers if a.kind in _FLOATS)
            if not (
                np.array_equal(ours.cells, theirs.cells) and all(e <= _TOLERANCE for e in errors)
            ):
                return False
        return True


@dataclass
class Rotation:
    """One model's turns. It edits blobs, and never calls the engine."""

    of_blocks: list[_SectionTurn]
    of_checkpoints: list[_SectionTurn]
    token_seconds: float = 0.0  # that moving one takes

    @classmethod
    def measured(cls, samples: dict[int, list[Sample]], pairings: list[Pairing]) -> Rotation:
        """From the same tokens at position 0 and at ever greater ones. It raises if none fits."""
        by_position = {at: [each.sections() for each in some] for at, some in samples.items()}
        turns = [
            _fit_section({at: [s[n] for s in some] for at, some in by_position.items()}, pairings)
            for n in range(len(by_position[0][0]))
        ]
        state = SavedState.read(samples[0][0].block)
        count = sum(section is not None for section in state.sections)
        rotation = cls(turns[:count], turns[count:])
        rotation.token_seconds = min(rotation._time(state) for _ in range(3))
        return rotation

    def move_block(self, block: Blob, positions: range, by: int) -> Blob:
        """Those of its cells, `by` positions further on."""
        state = SavedState.read(block)

        def wanted(section: Section) -> Section | None:
            at = section.positions
            kept = np.flatnonzero((positions.start <= at) & (at < positions.stop))
            if len(kept) != len(positions):
                raise StateError("a saved block lacks cells that were to be moved")
            return section if len(kept) == len(at) else section.only(kept)

        sections = [section and wanted(section) for section in state.sections]
        return _moved(replace(state, sections=sections), self.of_blocks, by)

    def move_checkpoint(self, checkpoint: Blob, by: int, window: int) -> Blob:
        """Cells from before the last window are left out: they would pass for exact ones."""

        def last_window(section: Section) -> Section | None:
            return section.only(
                np.flatnonzero(section.positions > section.positions.max() - window)
            )

        state = SavedState.read(checkpoint)
        sections = [section and last_window(section) for section in state.sections]
        recurrent = state.recurrent.copy()
        if recurrent[:4].any():  # its count of cells, which the cell's position follows
            recurrent[4:8].view(np.int32)[0] += by
        return _moved(
            replace(state, sections=sections, recurrent=recurrent), self.of_checkpoints, by
        )

    def _time(self, one_token: SavedState) -> float:
        copies = np.zeros(BLOCK_TOKENS, np.intp)
        block = replace(one_token, sections=[s and s.only(copies) for s in one_token.sections])
        started = time.thread_time()
        _moved(block, self.of_blocks, 1)
        return (time.thread_time() - started) / BLOCK_TOKENS


def _floats(layer: Layer) -> Floats:
    """A copy of its rows."""
    if layer.kind not in _FLOATS:
        raise StateError("its keys are quantised, and turning those would lose too much")
    return _converted(np.ascontiguousarray(layer.rows), _FLOATS[layer.kind], "fp32", np.float32)


def _like(layer: Layer, rows: Floats) -> Layer:
    return Layer(layer.kind, _converted(rows, "fp32", _FLOATS[layer.kind], layer.rows.dtype))


def _converted(rows: NDArray[Any], source: str, target: str, dtype: Any) -> NDArray[Any]:
    """ggml does this faster than numpy."""
    if source == target:
        return np.array(rows.view(dtype))
    converted = np.empty(rows.shape, dtype)
    convert = ggml(f"ggml_{source}_to_{target}_row", None, c_void_p, c_void_p, c_int64)
    convert(pointer(rows), pointer(converted), rows.size)
    return converted


def _difference(one: Floats, other: Floats) -> float:
    return float(np.linalg.norm(one - other)) / max(float(np.linalg.norm(other)), 1e-30)


def pairings_for(heads: set[int], widths: set[int]) -> list[Pairing]:
    """Every way that llama.cpp has, for those sizes of a head and of its turned part."""
    return [
        Pairing(head, start, width, is_by_halves)
        for head, width in itertools.product(sorted(heads), sorted(widths | heads))
        if 0 < width <= head and width % 2 == 0
        for start in {0, head - width}
        for is_by_halves in (False, True)
    ]


def _moved(state: SavedState, turns: list[_SectionTurn], by: int) -> Blob:
    if by:
        unused = iter(turns)
        sections = [section and next(unused).apply(section, by) for section in state.sections]
        state = replace(state, sections=sections)
    return state.to_blob(is_transposed=state.is_transposed)


def _fit_section(sections: dict[int, list[Section]], pairings: list[Pairing]) -> _SectionTurn:
    first, far = sections[0][0], max(sections)
    layers = [
        _fit_layer(
            {
                at: np.concatenate([_floats(s.keys[n]) for s in some])
                for at, some in sections.items()
            },
            pairings,
        )
        for n in range(len(first.keys))
    ]
    growth = sections[far][0].cells.copy().view(np.int32) - first.cells.copy().view(np.int32)
    return _SectionTurn(layers, growth[0] == far)


def _fit_layer(keys: dict[int, Floats], pairings: list[Pairing]) -> Turn:
    def fits() -> Iterator[tuple[float, Turn]]:
        for pairing in pairings:
            if keys[0].shape[1] % pairing.head == 0:
                turn = Turn.fitted(pairing, keys)
                yield (
                    max(_difference(turn.apply(keys[0].copy(), at), keys[at]) for at in keys),
                    turn,
                )

    error, turn = min(fits(), key=lambda fit: fit[0], default=(np.inf, None))
    if turn is None or not error <= _TOLERANCE:
        raise StateError("its keys depend on their position by more than a turn")
    return turn
