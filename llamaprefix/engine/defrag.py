"""Keeping each sequence's cells next to each other while several generate together."""

from __future__ import annotations

from collections.abc import Sequence

from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import Engine

TAIL = 16  # cells that a sequence gains between two defragmentations
_LONGEST_TAIL = 96  # it may include a short turn; this bounds the memory of a move


class Defragmenter:
    """Moves the cells that shared steps have interleaved into one stretch for each sequence.

    A step gives its sequences one cell each, in turn. Attention then reads a sequence's cells at a
    stride, which defeats a CPU's prefetching. So now and then their tails are saved, removed and
    restored one after the other. No value or position changes, and no more cells are needed.

    Only the sequences of the coming decode are touched, so recovery finds any that an exception
    has left short. The owner must call `leave` for a sequence that may now share its tail.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._starts: dict[int, int] = {}  # by sequence, the position where its tail begins

    def leave(self, seq: int) -> None:
        self._starts.pop(seq, None)

    def before(self, runs: Sequence[Run]) -> None:
        tails = []
        for run in runs:
            start = self._starts.get(run.seq, run.position)
            if 0 < run.position - start <= _LONGEST_TAIL:
                tails.append((run.seq, start, run.position))
            else:  # it is new, or has been cut back or read a long prompt since
                self._starts[run.seq] = run.position
        if len(tails) > 1 and any(stop - start >= TAIL for _, start, stop in tails):
            self._move(tails)

    def _move(self, tails: list[tuple[int, int, int]]) -> None:
        blocks = [self._engine.save_block(*tail, lambda size: True) for tail in tails]
        for seq, start, stop in tails:
            self._engine.seq_rm(seq, start)
            self._starts[seq] = stop
        for (seq, _, stop), block in zip(tails, blocks, strict=True):
            assert block is not None
            self._engine.restore_block(seq, block, stop)
