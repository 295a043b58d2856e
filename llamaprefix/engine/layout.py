"""What we assume about the bytes of llama.cpp's saved state.

A sequence's state is a header, then one or two attention sections, then its *partial* section: the
window or the recurrent state, which is all that `PARTIAL_ONLY` saves. A block is such a state
with the partial section emptied. A checkpoint is a `PARTIAL_ONLY` state.

An attention section has its count of streams, and for each a count of cells. A stream with cells
goes on with their positions, then each layer's keys, then each layer's values.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator

from llamaprefix.core.memory import Memory
from llamaprefix.core.span import Blob
from llamaprefix.errors import StateError

HEADER_BYTES = 8  # a magic number and a sequence id
_NO_CELLS = struct.pack("=II", 1, 0)  # a section of one stream without cells
_MOST_SEQUENCES = 256
# M-RoPE models keep a 2-D position and a token for each cell. That reading is tried first, since
# those small numbers can pass for further cells and a header, and keys can't.
CELL_EXTRA_BYTES = (12, 0)
ROTATION_BYTES = (8, 0)  # that follow the count of layers; none before 0.3.38
BY_CELL = struct.Struct("=iQ")  # before a layer's keys or values: their type, and a cell's bytes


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


def attention_cells(state: Blob) -> list[tuple[int, frozenset[int]]]:
    """The position and sequences of each cell in the state of all sequences (id -1)."""
    # Nothing says which of these the state has, but only one reading fits its sizes.
    for extra, rotation_bytes in itertools.product(CELL_EXTRA_BYTES, ROTATION_BYTES):
        with contextlib.suppress(struct.error, ValueError):
            return list(_read_cells(state, extra, rotation_bytes))
    raise StateError("the engine's cell table has an unknown layout")


def _read_cells(
    state: Blob, extra: int, rotation_bytes: int
) -> Iterator[tuple[int, frozenset[int]]]:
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
    if count:
        _check_keys(state[offset:], count, rotation_bytes)


def _check_keys(rest: Blob, n_cells: int, rotation_bytes: int) -> None:
    """Raise unless the keys of so many cells come next."""
    is_transposed, n_layers = struct.unpack_from("=II", rest.data)
    if is_transposed > 1 or not n_layers:
        raise ValueError("not what the keys start with")
    offset = 8 + rotation_bytes
    for _ in range(n_layers):
        _, size = BY_CELL.unpack_from(rest.data, offset)
        offset += BY_CELL.size + n_cells * size
        if not size or offset > len(rest):
            raise ValueError("not a layer's keys")


def check_context_state(state: bytes, size: int, architecture: str) -> None:
    """Refuse a whole-context state that isn't ours before llama.cpp allocates by its word."""
    name = architecture.encode()
    if size != len(state):
        raise StateError(f"the state is truncated: it has {len(state)} of {size} bytes")
    if not state.startswith(struct.pack("=I", len(name)) + name):
        raise StateError(f"the state was not saved from a {architecture} model")
