"""What we assume about the bytes of llama.cpp's saved state.

A sequence's state is a header, then one or two attention sections, then its *partial* section: the
window or the recurrent state, which is all that `PARTIAL_ONLY` saves. A block is such a state
with the partial section emptied. A checkpoint is a `PARTIAL_ONLY` state.

An attention section has its count of streams, and for each a count of cells. A stream with cells
goes on with their positions, then each layer's keys, then each layer's values.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from llamaprefix.core.memory import Memory
from llamaprefix.core.span import Blob
from llamaprefix.errors import StateError

HEADER_BYTES = 8  # a magic number and a sequence id
_NO_CELLS = struct.pack("=II", 1, 0)  # a section of one stream without cells
_MOST_SEQUENCES = 256
CELL_EXTRA_BYTES = 12  # the 2-D position and token that M-RoPE models keep for each cell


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


def attention_cells(state: Blob, *, has_mrope: bool) -> list[tuple[int, frozenset[int]]]:
    """The position and sequences of each cell in the state of all sequences (id -1)."""
    try:
        return list(_read_cells(state, CELL_EXTRA_BYTES if has_mrope else 0))
    except (struct.error, ValueError) as error:
        raise StateError("the engine's cell table has an unknown layout") from error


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


def check_context_state(state: bytes, size: int, architecture: str) -> None:
    """Refuse a whole-context state that isn't ours before llama.cpp allocates by its word."""
    name = architecture.encode()
    if size != len(state):
        raise StateError(f"the state is truncated: it has {len(state)} of {size} bytes")
    if not state.startswith(struct.pack("=I", len(name)) + name):
        raise StateError(f"the state was not saved from a {architecture} model")
