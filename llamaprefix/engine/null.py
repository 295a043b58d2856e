"""An engine with no model, for asking what the cache would do. Its state has only a size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from llamaprefix.core.span import Blob
from llamaprefix.engine.batch import Run
from llamaprefix.engine.costs import Costs
from llamaprefix.engine.protocol import Logits, Room
from llamaprefix.engine.signature import Signature

_NO_LOGITS: Logits = np.zeros((1, 1), np.float32)


@functools.lru_cache(1024)
def _blob(size: int) -> Blob:
    return np.broadcast_to(np.uint8(0), size)


class NullEngine:
    """It serves one branch at a time, and never shifts."""

    signature: Signature
    is_offloaded = False
    failure: str | None = None

    def __init__(self, costs: Costs, window: int = 0) -> None:
        self.n_vocab = self.n_batch = 2**31
        self.most_together = 1
        self.decoded = 0
        self.torn: set[int] = set()
        self._costs = costs
        self._window = window
        self._end = self._lowest = 0

    def decode(self, runs: Sequence[Run]) -> list[Logits]:
        (run,) = runs
        self.decoded += len(run.tokens)
        self._end = run.position + len(run.tokens)
        return [_NO_LOGITS]

    def end(self, seq: int) -> int:
        return self._end

    def lowest(self, seq: int) -> int:
        return self._lowest

    def clear(self) -> None:
        self._end = self._lowest = 0

    def remove(self, seq: int) -> None:
        self.clear()

    def reset_scratch(self) -> None:
        pass

    def truncate(self, seq: int, length: int) -> None:
        self._end = length

    def save_block(self, seq: int, start: int, stop: int, room: Room) -> Blob | None:
        size = (stop - start) * self._costs.token_bytes
        return _blob(size) if room(size) else None

    def restore_block(self, seq: int, blob: Blob, stop: int) -> None:
        self._end = stop

    def save_checkpoint(self, seq: int, room: Room) -> Blob | None:
        size = self._costs.checkpoint_bytes
        return _blob(size) if room(size) else None

    def load_checkpoint(self, seq: int, blob: Blob) -> None:
        self._lowest = max(0, self._end - self._window)

    def sizes(self, seq: int) -> tuple[int, int]:
        return self._end * self._costs.token_bytes, self._costs.checkpoint_bytes

    def _needs_a_model(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("one branch of text, with no other code, never needs this")

    decode_image = is_mirrored = attention_cells = fork = own_window = _needs_a_model
    seq_rm = restore_blocks = save_sequence = load_sequence = _needs_a_model
    hand_over = watch = probe = last_logits = _needs_a_model
