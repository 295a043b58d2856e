"""Decoding with whichever attention kernel is the faster on CPU.

A context has one kernel for life. Flash attention wins on whole tiles of a prompt, and is the only
one that keeps many sequences apart in one pool. But on fewer tokens than a tile it goes cell by
cell, and on a long chat plain attention over that sequence's cells alone is much quicker.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from llama_cpp import llama_cpp as api

from llamaprefix.core.span import Blob
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import TILE, LlamaEngine
from llamaprefix.engine.kinds import classify
from llamaprefix.engine.layout import HEADER_BYTES
from llamaprefix.engine.projector import Image
from llamaprefix.engine.protocol import Logits, Room
from llamaprefix.engine.saved import SavedState
from llamaprefix.engine.settings import padded
from llamaprefix.engine.watch import ContextWatch
from llamaprefix.errors import ConsistencyError, StateError

log = logging.getLogger("llamaprefix")

LEAST_CELLS = 256  # in a shorter sequence, attention is too small a part of a decode
LEAST_TOKENS = 8  # a sequence that has just decoded so many is likely to go on
PAYING_TOKENS = 24  # one run of so many saves what copying its sequence there and back costs
_RECENT = 8  # decodes
_LEAST_FILL = 0.6  # in a batch, every stream attends over as many cells as the longest has


def mirror_params(
    params: api.llama_context_params, cells: int, streams: int
) -> api.llama_context_params:
    """Those of a context without flash attention, in which each sequence has `cells` of its own."""
    own = api.llama_context_params.from_buffer_copy(params)
    own.flash_attn_type, own.kv_unified = api.LLAMA_FLASH_ATTN_TYPE_DISABLED, False
    own.n_ctx, own.n_seq_max = streams * padded(cells), streams
    own.n_batch = own.n_ubatch = own.n_outputs_max = TILE
    return own


class Mirror(LlamaEngine):
    """A context made with `mirror_params`. It can save and load a sequence only whole."""

    def __init__(self, ctx: api.llama_context_p, params: api.llama_context_params) -> None:
        super().__init__(ctx, params)
        self.streams = self._n_sequences = params.n_seq_max
        self.longest = self.n_cells // self.streams  # cells of one sequence
        self._has_partial = classify(self._model).needs_checkpoints

    def read(self, blob: Blob) -> SavedState:
        return SavedState.read(blob, self.streams)


@dataclass
class _Copy:
    stream: int  # its sequence in the mirror
    pooled: int  # the pool has its attention cells below this position
    is_ahead: bool = False  # it has changed since the pool had all of it


class MirroredEngine(LlamaEngine):
    """A pool with flash attention, and a *mirror* of a few of its sequences without it.

    The mirror is a second context. A long sequence that decodes a few tokens at a time is copied
    there, and goes on there. The pool keeps room for its new cells, and gets them, with the window
    or recurrent state, before anything else reads it. Any other change in the pool ends the copy.
    If a write-back tears the pool's part, the copy can still decode, but its cells can't be read.

    To its callers it is a plain `LlamaEngine`.
    """

    def __init__(
        self, ctx: api.llama_context_p, params: api.llama_context_params, mirror: Mirror
    ) -> None:
        super().__init__(ctx, params)
        self.mirror = mirror
        self._pool = LlamaEngine(ctx, params)  # the same context, with no regard for the mirror
        self._pool.torn = self.torn
        self._window = self.kind.window_size if self.kind else 0
        self._copies: dict[int, _Copy] = {}  # by the pool's sequence
        self._n_decodes = 0
        self._recent: dict[int, tuple[int, int]] = {}  # a sequence's last decode, and its tokens
        self._is_shared = False  # with other code, which may give the pool an adapter

    def decode(self, runs: Sequence[Run]) -> list[Logits]:
        if self._mirror_pays(runs):
            try:
                return self.decode_in_mirror(runs)
            except StateError as error:
                if len(runs) > 1:  # some may have been decoded
                    raise
                self.reset_scratch()
                log.warning("%s; decoding with flash attention instead", error)
        for run in runs:
            if run.seq in self._copies:
                self._end_copy(run.seq)
        return super().decode(runs)

    def decode_in_mirror(self, runs: Sequence[Run]) -> list[Logits]:
        count = len(runs[0].tokens)
        if len(runs) > min(self.mirror.streams, TILE // count):
            for run in runs if len(runs) <= self.mirror.streams else ():
                if run.seq not in self._copies:  # now, so that none pushes out another
                    self._start_copy(run.seq, runs)
            return [self.decode_in_mirror([run])[0].copy() for run in runs]
        there = []
        for seq, position, tokens, rows, *_ in runs:
            copy = self._copies.get(seq) or self._start_copy(seq, runs)
            copy.is_ahead = True
            there.append(Run(copy.stream, position, tokens, rows))
        self.decoded += len(runs) * count
        return self.mirror.decode(there)

    def decode_image(self, seq: int, position: int, image: Image) -> None:
        self._end_copy(seq)
        super().decode_image(seq, position, image)

    def is_mirrored(self, seq: int) -> bool:
        return seq in self._copies

    def hand_over(self) -> None:
        for seq in list(self._copies):
            self._end_copy(seq)

    def watch(self) -> ContextWatch:
        self._is_shared = True
        return super().watch()

    def end(self, seq: int) -> int:
        copy = self._copies.get(seq)
        return self.mirror.end(copy.stream) if copy else self._pool.end(seq)

    def lowest(self, seq: int) -> int:
        """Only what the next token attends to is certain to stay.

        A copy may be made or written back at any time, even between a plan and its fork. That
        keeps one window, and takes its cells from whatever other windows have left behind.
        """
        copy = self._copies.get(seq)
        lowest = self.mirror.lowest(copy.stream) if copy else self._pool.lowest(seq)
        return max(lowest, self.end(seq) - self._window + 1) if self._window else lowest

    def clear(self) -> None:
        self._copies.clear()
        super().clear()

    def remove(self, seq: int) -> None:
        self._copies.pop(seq, None)
        super().remove(seq)

    def seq_rm(self, seq: int, length: int) -> bool:
        if (copy := self._copies.get(seq)) is None:
            return self._pool.seq_rm(seq, length)
        copy.is_ahead = True
        was_pooled, copy.pooled = copy.pooled, min(copy.pooled, length)
        if not self.mirror.seq_rm(copy.stream, length):
            copy.pooled = was_pooled
            return False
        if length < was_pooled and seq not in self.torn:
            self._pool.truncate(seq, length)
        return True

    def truncate(self, seq: int, length: int) -> None:
        if not self.seq_rm(seq, length):
            self._end_copy(seq)
            self._pool.truncate(seq, length)

    def fork(self, source: int, target: int, length: int) -> None:
        self._write_back(source)
        self._pool.fork(source, target, length)

    def own_window(self, seq: int) -> None:
        self._end_copy(seq)
        self._pool.own_window(seq)

    def save_block(self, seq: int, start: int, stop: int, room: Room) -> Blob | None:
        if (copy := self._copies.get(seq)) and (stop > copy.pooled or seq in self.torn):
            self._write_back(seq)
        return self._pool.save_block(seq, start, stop, room)

    def restore_block(self, seq: int, blob: Blob, stop: int) -> None:
        self._end_copy(seq)
        self._pool.restore_block(seq, blob, stop)

    def save_checkpoint(self, seq: int, room: Room) -> Blob | None:
        if (copy := self._copies.get(seq)) is None:
            return self._pool.save_checkpoint(seq, room)
        blob = self.mirror.save_checkpoint(copy.stream, room)
        return None if blob is None else self.mirror.read(blob).to_blob(is_transposed=False)

    def load_checkpoint(self, seq: int, blob: Blob) -> None:
        self._end_copy(seq)
        self._pool.load_checkpoint(seq, blob)

    def save_sequence(self, seq: int) -> Blob:
        self._write_back(seq)
        return self._pool.save_sequence(seq)

    def load_sequence(self, seq: int, blob: Blob) -> None:
        self.remove(seq)
        self._pool.load_sequence(seq, blob)

    def sizes(self, seq: int) -> tuple[int, int]:
        if (copy := self._copies.get(seq)) is None:
            return self._pool.sizes(seq)
        attention, partial = self.mirror.sizes(copy.stream)
        return (attention, partial) if self._has_partial else (attention + partial, 0)

    def attention_cells(self) -> list[tuple[int, frozenset[int]]] | None:
        """The pool's, and those that only the mirror has so far. Nothing is written back."""
        if (cells := super().attention_cells()) is not None:
            for seq, copy in self._copies.items():
                section = self.mirror.read(self.mirror.save_sequence(copy.stream)).sections[0]
                own = sorted(section.positions.tolist()) if section else []
                pooled = sorted(position for position, seqs in cells if seq in seqs)
                if own[: len(pooled)] != pooled or len(pooled) < bisect_left(own, copy.pooled):
                    raise ConsistencyError("the mirror does not go on from its sequence")
                cells += ((position, frozenset([seq])) for position in own[len(pooled) :])
        return cells

    def _mirror_pays(self, runs: Sequence[Run]) -> bool:
        """It also notes the runs as recent."""
        count, total, longest, are_due = len(runs[0].tokens), 0, 0, True
        self._n_decodes = now = self._n_decodes + 1
        for run in runs:
            last, before = self._recent.get(run.seq, (0, 0))
            in_a_row = count + (before if now - last <= _RECENT else 0)
            self._recent[run.seq] = now, in_a_row
            are_due &= run.seq in self._copies or in_a_row >= LEAST_TOKENS
            total, longest = total + run.position, max(longest, run.position)
            if run.stays_in_pool or max(run.position, run.n_cells) + count > self.mirror.longest:
                return False
        if self._is_shared or count >= TILE or total < LEAST_CELLS * len(runs):
            return False
        if count >= PAYING_TOKENS:
            # A draft must keep its copy until it is verified: the pool would get too late a window.
            return len(runs) <= self.mirror.streams or runs[0].rows < count
        n_recent = 0
        for last, _ in self._recent.values():
            n_recent += now - last <= _RECENT
        is_even = total >= _LEAST_FILL * longest * len(runs)
        is_there = len(runs) == 1 and runs[0].seq in self._copies
        return is_there or (are_due and is_even and n_recent <= self.mirror.streams)

    def _start_copy(self, seq: int, batch: Sequence[Run]) -> _Copy:
        if len(self._copies) == self.mirror.streams:
            others = self._copies.keys() - {run.seq for run in batch}
            self._end_copy(min(others, key=lambda other: self._recent.get(other, (0, 0))))
        taken = {copy.stream for copy in self._copies.values()}
        copy = _Copy(min(set(range(self.mirror.streams)) - taken), self._pool.end(seq))
        self.mirror.remove(copy.stream)
        if copy.pooled:
            state = SavedState.read(self._pool.save_sequence(seq))
            blob = state.to_blob(is_transposed=True, streams=self.mirror.streams)
            self.mirror.load_sequence(copy.stream, blob)
        self._copies[seq] = copy
        return copy

    def _end_copy(self, seq: int) -> None:
        self._write_back(seq)
        self._copies.pop(seq, None)

    def _write_back(self, seq: int) -> None:
        """If it is cut short and the sequence is not torn, doing it again puts the pool right."""
        if seq in self.torn:
            raise StateError("a sequence lost cells when llama.cpp refused its state")
        if (copy := self._copies.get(seq)) is None or not copy.is_ahead:
            return
        self._pool.truncate(seq, copy.pooled)
        state = self.mirror.read(self.mirror.save_sequence(copy.stream))
        full, windows = state.sections[: self._n_sections], state.sections[self._n_sections :]
        tails = [each and each.only(np.flatnonzero(each.positions >= copy.pooled)) for each in full]
        if any(tails):
            no_partial = self._empty_partial[HEADER_BYTES:][: None if self._has_partial else 0]
            block = replace(state, sections=tails, recurrent=no_partial)
            self._pool.restore_block(seq, block.to_blob(is_transposed=False), -1)
        if self._has_partial:
            checkpoint = replace(state, sections=windows)
            self._pool.load_checkpoint(seq, checkpoint.to_blob(is_transposed=False))
        copy.pooled = 1 + max((int(each.positions.max()) for each in full if each), default=-1)
        copy.is_ahead = False

    @property
    def _n_sections(self) -> int:
        """Of full attention. Each takes eight bytes while it is empty."""
        partial = len(self._empty_partial) if self._has_partial else HEADER_BYTES
        return (len(self._empty) - partial) // 8
