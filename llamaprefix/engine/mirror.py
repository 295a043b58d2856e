"""Decoding with whichever attention kernel is the faster on CPU.

A context has one kernel for life. Flash attention wins on whole tiles of a prompt, and is the only
one that keeps a batch's sequences apart in one pool. But on fewer tokens than a tile it goes cell
by cell, and plain attention over that sequence's cells alone is much quicker.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from llama_cpp import llama_cpp as api

from llamaprefix.core.span import Blob
from llamaprefix.engine import layout
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import TILE, Engine, Logits
from llamaprefix.engine.defrag import Defragmenter
from llamaprefix.engine.projector import Image
from llamaprefix.engine.settings import padded
from llamaprefix.errors import ConsistencyError, StateError

log = logging.getLogger("llamaprefix")

LEAST_CELLS = 256  # in a shorter sequence, attention is too small a part of a decode
LEAST_TOKENS = 8  # decoding so many in the mirror saves what copying the sequence there costs
_CHUNK = 512  # cells that are copied at a time


def mirror_params(params: api.llama_context_params, n_ctx: int) -> api.llama_context_params:
    """Those of a context without flash attention, for one sequence and its scratch."""
    own = api.llama_context_params.from_buffer_copy(params)
    own.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    own.n_ctx, own.n_seq_max, own.n_rs_seq = padded(n_ctx), 2, 0
    own.n_batch = own.n_ubatch = own.n_outputs_max = TILE
    return own


class MirroredEngine(Engine):
    """A dense model's pool with flash attention, and a *mirror* of one sequence without it.

    The mirror is a second context. A sequence that decodes a few tokens at a time is copied there,
    and goes on there. Either copy may be ahead, and the other is always a prefix of it. New cells
    are written back before anything else uses that sequence in the pool, which has kept room for
    them. It also defragments the pool. To its callers it is a plain `Engine`.
    """

    def __init__(
        self, ctx: api.llama_context_p, params: api.llama_context_params, mirror: Engine
    ) -> None:
        super().__init__(ctx, params)
        self._pool = Engine(ctx, params)  # the same context, with no regard for the mirror
        self._defragmenter = Defragmenter(self._pool)
        self._mirror = mirror
        self._mirrored: int | None = None  # the sequence that is the mirror's sequence 0
        self._alone = 0, 0  # the sequence that last decoded alone, and how many tokens in a row
        self._is_shift_pending = False  # in the mirror, until it next decodes

    def decode(self, runs: Sequence[Run]) -> list[Logits]:
        seq, count = runs[0].seq, len(runs[0].tokens)
        before = self._alone[1] if self._alone[0] == seq else 0
        in_a_row = count + (before if len(runs) == 1 else 0)
        self._alone = seq, in_a_row if len(runs) == 1 else 0
        if (
            count >= TILE
            or in_a_row < (LEAST_TOKENS if len(runs) == 1 else 2 * LEAST_TOKENS)
            or not all(LEAST_CELLS <= run.position <= self._mirror.n_cells - count for run in runs)
        ):
            return self.decode_in_pool(runs)
        if len(runs) == 1:
            return [self._decode_alone(runs[0])]
        return [np.copy(self._decode_alone(run)) for run in runs]

    def decode_in_pool(self, runs: Sequence[Run]) -> list[Logits]:
        for run in runs:
            self._write_back(run.seq)
        if len(runs) > 1:
            self._defragmenter.before(runs)
        return super().decode(runs)

    def decode_in_mirror(self, run: Run) -> Logits:
        self._bring_in(run.seq, run.position)
        self.decoded += len(run.tokens)
        (logits,) = self._mirror.decode([run._replace(seq=0)])
        self._is_shift_pending = False
        return logits

    def decode_image(self, seq: int, position: int, image: Image) -> None:
        self._write_back(seq)
        super().decode_image(seq, position, image)

    def hand_over(self) -> None:
        if self._mirrored is not None:
            self._write_back(self._mirrored)
            self._mirrored = None

    def end(self, seq: int) -> int:
        return max(self._pool.end(seq), self._mirror.end(0) if seq == self._mirrored else 0)

    def lowest(self, seq: int) -> int:
        is_only_there = seq == self._mirrored and not self._pool.end(seq)
        return self._mirror.lowest(0) if is_only_there else self._pool.lowest(seq)

    def clear(self) -> None:
        self._mirrored = None
        self._mirror.clear()
        super().clear()

    def remove(self, seq: int) -> None:
        if seq == self._mirrored:
            self._mirrored = None
        super().remove(seq)

    def reset_scratch(self) -> None:
        self._mirror.reset_scratch()
        super().reset_scratch()

    def seq_rm(self, seq: int, length: int) -> bool:
        if seq == self._mirrored:
            self._mirror.seq_rm(0, length)
        return super().seq_rm(seq, length)

    def seq_cp(self, source: int, target: int, start: int, stop: int) -> None:
        self._write_back(source)
        self._defragmenter.leave(source)
        self._defragmenter.leave(target)
        super().seq_cp(source, target, start, stop)

    def fork(self, source: int, target: int, length: int) -> None:
        """The mirror goes with the fork, which is the one that decodes next."""
        super().fork(source, target, length)
        if source == self._mirrored and length > 0:
            self._mirrored = None
            self._mirror.seq_rm(0, length)
            self._mirrored = target

    def shift(self, seq: int, start: int, gap: int, *, shared: bool) -> None:
        """In the mirror, since llama.cpp rotates every cell of a context, used or not."""
        self._bring_in(seq, self.end(seq))
        self._pool.seq_rm(seq, start)
        self._is_shift_pending = True
        self._mirror.shift(0, start, gap, shared=False)

    def restore_block(self, seq: int, blob: Blob, stop: int) -> None:
        self._write_back(seq)
        super().restore_block(seq, blob, stop)

    def save_sequence(self, seq: int) -> Blob:
        self._write_back(seq)
        return super().save_sequence(seq)

    def load_sequence(self, seq: int, blob: Blob) -> None:
        self.remove(seq)
        super().load_sequence(seq, blob)

    def sizes(self, seq: int) -> tuple[int, int]:
        self._write_back(seq)
        return super().sizes(seq)

    def attention_cells(self) -> list[tuple[int, frozenset[int]]] | None:
        """The pool's, and those that only the mirror has so far. Nothing is written back."""
        cells = super().attention_cells()
        if cells is not None and (seq := self._mirrored) is not None:
            own = sorted(position for position, _ in self._mirror.attention_cells() or ())
            if own != list(range(len(own))):
                raise ConsistencyError("the mirror does not hold a prefix of its sequence")
            cells += ((position, frozenset([seq])) for position in own[self._pool.end(seq) :])
        return cells

    def _decode_alone(self, run: Run) -> Logits:
        try:
            return self.decode_in_mirror(run)
        except StateError as error:
            log.warning("%s; decoding with flash attention instead", error)
            return self.decode_in_pool([run])[0]

    def _bring_in(self, seq: int, stop: int) -> None:
        if seq != self._mirrored:
            self.hand_over()
            self._mirror.remove(0)
            self._mirrored, self._is_shift_pending = seq, False
        _copy(self._pool, seq, self._mirror, 0, stop)

    def _write_back(self, seq: int | None) -> None:
        if seq is not None and seq == self._mirrored:
            if self._is_shift_pending:
                self._mirror.apply_shift()
                self._is_shift_pending = False
            _copy(self._mirror, 0, self._pool, seq, self._mirror.end(0))


def _copy(source: Engine, seq: int, target: Engine, target_seq: int, stop: int) -> None:
    """Give the target what it lacks below `stop`. If it is cut short, the target has a prefix."""
    for start in range(target.end(target_seq), stop, _CHUNK):
        try:
            block = source.save_block(seq, start, min(start + _CHUNK, stop), lambda size: True)
            assert block is not None
            layout.transpose_values(block)
            target.restore_block(target_seq, block, stop)
        except BaseException:
            source.reset_scratch()
            target.reset_scratch()
            raise
