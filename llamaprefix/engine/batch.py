"""A `llama_batch` whose arrays are numpy's, so that filling it takes no loop."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from llama_cpp import llama_cpp as api
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens


def pointer(array: NDArray[Any], ctype: Any = ctypes.c_uint8) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctype))


class Batch:
    def __init__(self, size: int) -> None:
        self._tokens, self._positions, self._seqs = np.zeros((3, size), np.int32)
        self._outputs = np.zeros(size, np.int8)
        self._offsets = np.arange(size, dtype=np.int32)
        self._seq_counts = np.ones(size, np.int32)
        self._seq_lists = self._seqs.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        self._batch = api.llama_batch(
            token=pointer(self._tokens, ctypes.c_int32),
            pos=pointer(self._positions, ctypes.c_int32),
            n_seq_id=pointer(self._seq_counts, ctypes.c_int32),
            seq_id=pointer(self._seq_lists, ctypes.POINTER(ctypes.c_int32)),
            logits=pointer(self._outputs, ctypes.c_int8),
        )

    def of_one_sequence(
        self, seq: int, position: int, tokens: Tokens, rows: int
    ) -> api.llama_batch:
        """The last `rows` tokens ask for logits."""
        count = self._batch.n_tokens = len(tokens)
        if count == 1:  # every generated token; scalars are several times quicker to set
            self._tokens[0], self._positions[0] = tokens[0], position
            self._seqs[0], self._outputs[0] = seq, rows
            return self._batch
        self._tokens[:count] = tokens
        np.add(self._offsets[:count], position, out=self._positions[:count])
        self._seqs[:count] = seq
        self._outputs[: count - rows] = 0
        self._outputs[count - rows : count] = 1
        return self._batch

    def of_one_token_each(self, parts: list[tuple[int, int, int]]) -> api.llama_batch:
        count = self._batch.n_tokens = len(parts)
        self._seqs[:count], self._positions[:count], self._tokens[:count] = zip(*parts, strict=True)
        self._outputs[:count] = 1
        return self._batch
