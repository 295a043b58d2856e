"""A `llama_batch` whose arrays are numpy's, so that filling it takes no loop."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import llama_cpp as api
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens


def pointer(array: NDArray[Any], ctype: Any = ctypes.c_uint8) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctype))


class Run(NamedTuple):
    seq: int
    position: int
    tokens: Tokens
    rows: int  # so many of the last tokens ask for logits
    stays_in_pool: bool = False  # as when its caller may read the logits from the context itself
    n_cells: int = 0  # at most so many come before it; images can make them more than positions


class BatchBuffer:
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

    def put(self, at: int, seq: int, position: int, tokens: Tokens, rows: int) -> api.llama_batch:
        """Make a run the batch's last, from index `at` on."""
        end = self._batch.n_tokens = at + len(tokens)
        if end == at + 1:  # every generated token; scalars are several times quicker to set
            self._tokens[at], self._positions[at] = tokens[0], position
            self._seqs[at], self._outputs[at] = seq, rows
            return self._batch
        self._tokens[at:end] = tokens
        np.add(self._offsets[: len(tokens)], position, out=self._positions[at:end])
        self._seqs[at:end] = seq
        self._outputs[at : end - rows] = 0
        self._outputs[end - rows : end] = 1
        return self._batch
