"""One llama.cpp context, as the sequences, blocks and checkpoints that the cache thinks in."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as api

from llamaprefix.core.cells import MAX_SEQUENCES
from llamaprefix.core.memory import Dense, Memory, WholeSequences
from llamaprefix.core.span import Blob
from llamaprefix.core.state import Pool
from llamaprefix.engine import layout
from llamaprefix.engine.batch import BatchBuffer, Run, pointer
from llamaprefix.engine.kinds import recognise
from llamaprefix.engine.log import device_failures
from llamaprefix.engine.projector import Image
from llamaprefix.engine.protocol import Logits, Room
from llamaprefix.engine.saved import joined
from llamaprefix.engine.signature import Signature
from llamaprefix.engine.watch import ContextWatch
from llamaprefix.errors import EngineError, StateError

NO_ROWS: Logits = np.empty((0, 0), np.float32)

TILE = 64  # flash attention on CPU is fastest on whole tiles of so many tokens

_WHOLE, _PARTIAL = 0, api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_MROPE = api.LLAMA_ROPE_TYPE_MROPE, api.LLAMA_ROPE_TYPE_IMROPE
_COMPUTE_FAILED = -3  # of llama_decode
_LEAST_BEARABLE, _BEARABLE_SHARE = 256, 8


@functools.lru_cache(256)
def _view(address: int, rows: int, columns: int) -> Logits:
    floats = (ctypes.c_float * (rows * columns)).from_address(address)
    return np.ndarray((rows, columns), np.float32, memoryview(floats))


class LlamaEngine:
    """The `Engine` that calls llama.cpp's memory, decode and state functions, for one context.

    It owns the batch and the last sequence id, which is scratch and is empty between calls.

    A call that is cut short may *tear* a sequence: it lacks cells, though its positions need not
    show that. Such a sequence is in `torn` until it is removed.
    """

    signature: Signature  # the proof at load sets it
    is_offloaded = False  # the loader sets it, if any layer is on a GPU
    failure: str | None = None  # of the device, until a decode succeeds again

    def __init__(self, ctx: api.llama_context_p, params: api.llama_context_params) -> None:
        self._ctx = ctx
        self._model: Any = api.llama_get_model(ctx)
        self._memory: Any = api.llama_get_memory(ctx)
        # llama.cpp tries all micro-batches out before it computes the first, and doesn't put back
        # the window cells that the trial purged. If cells are out of order, some are still needed.
        has_window = api.llama_model_n_swa(self._model) > 0
        self.n_batch: int = (api.llama_n_ubatch if has_window else api.llama_n_batch)(ctx)
        self.most_together: int = api.llama_n_ubatch(ctx)
        self.n_cells: int = api.llama_n_ctx(ctx)
        self.n_vocab: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._n_sequences = self._scratch = min(api.llama_n_seq_max(ctx) - 1, MAX_SEQUENCES)
        self._empty = self._read(self._scratch, _WHOLE)
        self._empty_partial = self._read(self._scratch, _PARTIAL)
        # None if it is of a kind that this class can't serve.
        self.kind = recognise(self._model, self._empty.tobytes(), self._empty_partial.tobytes())
        self._has_partial = not isinstance(self.kind, Dense)
        self._has_attention = not self._has_partial or len(self._empty) > len(self._empty_partial)

        self.decoded = 0  # tokens that have gone to llama_decode
        self.torn: set[int] = set()
        self._batch = BatchBuffer(self.n_batch)
        self._keeps_snapshots = api.llama_n_rs_seq(ctx) > 0

    def pool(self, *, one_branch: bool, idle_cells_are_free: bool) -> Pool:
        """What the planner may use."""
        memory = self.kind
        assert memory is not None
        return Pool(
            memory,
            cells=self.n_cells,
            branches=1 if one_branch else self._n_sequences,
            idle_cells_cost=memory.has_cells and not idle_cells_are_free,
            rollback=self.n_batch if memory.rewinds else api.llama_n_rs_seq(self._ctx),
            defragments=isinstance(memory, Dense) and idle_cells_are_free and not self.is_offloaded,
            bearable_cells=self._bearable_cells(),
        )

    def decode(self, runs: Sequence[Run]) -> list[Logits]:
        """One batch, of runs of one length in different sequences.

        Returns the rows of logits that each asked for. They last until the next decode.
        """
        count = len(runs[0].tokens)
        assert len(runs) <= self.most_together and 0 < len(runs) * count <= self.n_batch
        ends = {}
        for index, run in enumerate(sorted(runs)):  # recurrent models batch only ids in a row
            assert run.rows <= len(run.tokens) == count and 0 <= run.seq < self._n_sequences
            batch, ends[run.seq] = self._batch.put(index * count, *run[:4]), (index + 1) * count
        self.decoded += batch.n_tokens
        if self.is_offloaded:
            device_failures.listen()
        if code := api.llama_decode(self._ctx, batch):
            if code == _COMPUTE_FAILED:
                self.failure = self.failure or "the device failed to compute a batch"
            raise EngineError(f"llama_decode returned {code}")
        self._synchronize()
        if len(runs) == 1:
            return [self._logits(count - runs[0].rows, runs[0].rows)]
        return [self._logits(ends[run.seq] - run.rows, run.rows) for run in runs]

    def decode_image(self, seq: int, position: int, image: Image) -> None:
        self.decoded += image.n_cells
        if self.is_offloaded:
            device_failures.listen()
        image.decode(self._ctx, seq, position, self.n_batch)
        self._synchronize()

    def use_one_thread(self) -> None:
        api.llama_set_n_threads(self._ctx, 1, 1)

    def is_mirrored(self, seq: int) -> bool:
        """Whether the sequence is being decoded outside the pool."""
        return False

    def hand_over(self) -> None:
        """Other code is about to use the context, and must find all of each sequence there."""

    def watch(self) -> ContextWatch:
        return ContextWatch(self._ctx)

    def probe(self, token: int) -> Logits | None:
        """The logits of that token alone, if there is room to decode it beside the sequences."""
        batch = self._batch.put(0, self._scratch, 0, np.array([token], np.int32), rows=1)
        logits = None if api.llama_decode(self._ctx, batch) else self.last_logits()
        self.reset_scratch()
        return logits

    def last_logits(self) -> Logits | None:
        """A copy of the last row of the latest decode, whoever made it."""
        row = api.llama_get_logits_ith(self._ctx, -1)
        return np.ctypeslib.as_array(row, (self.n_vocab,)).copy() if row else None

    def end(self, seq: int) -> int:
        """One more than the highest position of `seq`."""
        return int(api.llama_memory_seq_pos_max(self._memory, seq)) + 1

    def lowest(self, seq: int) -> int:
        return int(api.llama_memory_seq_pos_min(self._memory, seq))

    def clear(self) -> None:
        api.llama_memory_clear(self._memory, True)
        self.torn.clear()

    def remove(self, seq: int) -> None:
        if not api.llama_memory_seq_rm(self._memory, seq, -1, -1):
            raise EngineError(f"llama.cpp refused to remove sequence {seq}")
        self.torn.discard(seq)

    def reset_scratch(self) -> None:
        self.remove(self._scratch)

    def seq_rm(self, seq: int, length: int) -> bool:
        """Remove positions from `length` on, unless a recurrent state refuses."""
        return bool(api.llama_memory_seq_rm(self._memory, seq, length, -1))

    def truncate(self, seq: int, length: int) -> None:
        """Keep `length` cells. A recurrent state stays ahead until a checkpoint is loaded."""
        if not self.seq_rm(seq, length):
            self.seq_cp(seq, self._scratch, 0, length)
            self.torn.add(seq)
            self.seq_rm(seq, 0)
            self._take_scratch(seq, length)
            self.torn.remove(seq)

    def seq_cp(self, source: int, target: int, start: int, stop: int) -> None:
        """Let `target` hold the cells of `source` at [start, stop) too. No state is copied.

        `target` must have none of those positions. A recurrent state comes whole, whatever the
        range, and -1 for `stop` means to the end.
        """
        api.llama_memory_seq_cp(self._memory, source, target, start, stop)

    def fork(self, source: int, target: int, length: int) -> None:
        """`seq_cp` a prefix into an empty sequence that will go on from it.

        After a rollback, only the sequence itself knows which snapshot is its recurrent state. So
        that is first made its plain state, by saving and loading it.
        """
        if self._keeps_snapshots:
            self.own_window(source)
        self.seq_cp(source, target, 0, length)

    def own_window(self, seq: int) -> None:
        """Give `seq` its own copy of its window: the engine recycles no cell that is shared."""
        self.load_checkpoint(seq, self._read(seq, _PARTIAL))

    def save_block(self, seq: int, start: int, stop: int, room: Room) -> Blob | None:
        """The attention state of [start, stop), if `room` grants its size."""
        if not self._has_attention:
            return np.empty(0, np.uint8) if room(0) else None
        scratch = self._scratch
        self.seq_cp(seq, scratch, start, stop)
        if self._has_partial:
            self._write(scratch, self._empty_partial, _PARTIAL)  # lets go of a recurrent state
        whole = self._size(scratch, _WHOLE)
        window = (
            self._size(scratch, _PARTIAL) - len(self._empty_partial) if self._has_partial else 0
        )
        blob = self._read(scratch, _WHOLE, whole) if room(whole - window) else None
        self.reset_scratch()
        if blob is not None and window:
            nothing = self._empty_partial[layout.HEADER_BYTES :]
            return np.concatenate([blob[: whole - window - len(nothing)], nothing])
        return blob

    def restore_block(self, seq: int, blob: Blob, stop: int) -> None:
        """Add the block's positions below `stop` to `seq`. It needs room for the whole block."""
        if self._has_attention:
            self._write(self._scratch, blob, _WHOLE)
            self._take_scratch(seq, stop)

    def restore_blocks(self, seq: int, blocks: Sequence[tuple[Blob, int]]) -> None:
        """As `restore_block` for each in turn, but with one transfer for each layer's tensor."""
        if self._has_attention:
            self.restore_block(seq, joined(blocks), blocks[-1][1])

    def save_checkpoint(self, seq: int, room: Room) -> Blob | None:
        size = self._size(seq, _PARTIAL)
        return self._read(seq, _PARTIAL, size) if room(size) else None

    def load_checkpoint(self, seq: int, blob: Blob) -> None:
        self.torn.add(seq)  # if it refuses the state, llama.cpp may empty the whole sequence
        self._write(seq, blob, _PARTIAL)
        self.torn.remove(seq)

    def save_sequence(self, seq: int) -> Blob:
        return self._read(seq, _WHOLE)

    def load_sequence(self, seq: int, blob: Blob) -> None:
        self._write(seq, blob, _WHOLE)

    def sizes(self, seq: int) -> tuple[int, int]:
        """The bytes of the attention state of `seq`, and of a checkpoint of it."""
        partial = self._size(seq, _PARTIAL) if self._has_partial else 0
        return self._size(seq, _WHOLE) - partial, partial

    def attention_cells(self) -> list[tuple[int, frozenset[int]]] | None:
        """The engine's own cell table, if it has full attention. This copies all its state."""
        if not self._has_attention:
            return None
        has_mrope = api.llama_model_rope_type(self._model) in _MROPE
        return layout.attention_cells(self._read(-1, _WHOLE), has_mrope=has_mrope)

    def _synchronize(self) -> None:
        """On a GPU a decode has only been launched, and may fail yet."""
        api.llama_synchronize(self._ctx)
        self.failure = device_failures.heard() if self.is_offloaded else None
        if self.failure:
            raise EngineError(f"the device failed: {self.failure}")

    def _logits(self, index: int, rows: int) -> Logits:
        if rows == 0:
            return np.empty((0, self.n_vocab), np.float32)
        first = api.llama_get_logits_ith(self._ctx, index)
        if not first:
            raise EngineError("llama_decode gave no logits")
        return _view(ctypes.addressof(first.contents), rows, self.n_vocab)

    def _bearable_cells(self) -> int:
        """Attending over a cell takes 4 * width * layers operations, and a token 2 * weights."""
        model = self._model
        width = api.llama_model_n_embd(model) * api.llama_model_n_layer(model)
        as_one_token: int = api.llama_model_n_params(model) // (2 * width)
        return max(_LEAST_BEARABLE, as_one_token // _BEARABLE_SHARE)

    def _take_scratch(self, seq: int, stop: int) -> None:
        self.seq_cp(self._scratch, seq, 0, stop)
        self.reset_scratch()

    def _size(self, seq: int, flags: int) -> int:
        size: int = api.llama_state_seq_get_size_ext(self._ctx, seq, flags)
        if not size:
            raise EngineError("llama.cpp failed to measure a sequence's state")
        return size

    def _read(self, seq: int, flags: int, size: int | None = None) -> Blob:
        blob = np.empty(size or self._size(seq, flags), np.uint8)
        call = self._ctx, pointer(blob), len(blob), seq
        if flags == _WHOLE:
            count = api.llama_state_seq_get_data(*call)
        else:
            count = api.llama_state_seq_get_data_ext(*call, flags)
        if count != len(blob):
            raise StateError("llama.cpp failed to save a sequence's state")
        return blob

    def _write(self, seq: int, blob: Blob, flags: int) -> None:
        call = self._ctx, pointer(blob), len(blob), seq
        if flags == _WHOLE:
            count = api.llama_state_seq_set_data(*call)
        else:
            count = api.llama_state_seq_set_data_ext(*call, flags)
        if count != len(blob):
            raise StateError("llama.cpp refused to restore saved state")


class WholeSequenceEngine(LlamaEngine):
    """For any other memory. It has one sequence, which it saves, loads and removes only whole.

    It never calls `seq_cp`, so it needs no scratch sequence and runs on stock's settings.
    """

    def __init__(self, ctx: api.llama_context_p, params: api.llama_context_params) -> None:
        super().__init__(ctx, params)
        self.kind: Memory | None = WholeSequences()
        self._n_sequences, self._has_attention = 1, False

    def reset_scratch(self) -> None:
        pass

    def probe(self, token: int) -> Logits | None:
        return None

    def truncate(self, seq: int, length: int) -> None:
        """A checkpoint is loaded next, and brings all."""
        self.remove(seq)

    def save_checkpoint(self, seq: int, room: Room) -> Blob | None:
        size = self._size(seq, _WHOLE)
        return self._read(seq, _WHOLE, size) if room(size) else None

    def load_checkpoint(self, seq: int, blob: Blob) -> None:
        self.load_sequence(seq, blob)

    def sizes(self, seq: int) -> tuple[int, int]:
        return 0, self._size(seq, _WHOLE)


class UncachedEngine(WholeSequenceEngine):
    """For a model of which no state may be reused. It is only ever asked to decode and remove."""

    def __init__(self, ctx: api.llama_context_p, params: api.llama_context_params) -> None:
        super().__init__(ctx, params)
        self.n_batch = min(self.n_batch, self.most_together)  # more aborts non-causal attention
