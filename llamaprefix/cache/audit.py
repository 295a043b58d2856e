"""Checking the table, the tree, the RAM tier and the engine against each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from llamaprefix.core import images
from llamaprefix.core.sharing import SHARED, graft_key
from llamaprefix.core.span import BLOCK_TOKENS, SPAN_BYTES, Span
from llamaprefix.core.state import CacheState
from llamaprefix.engine.protocol import Engine
from llamaprefix.errors import ConsistencyError


def require(holds: object, claim: str) -> None:
    if not holds:
        raise ConsistencyError(f"the cache is inconsistent; it should be true that {claim}")


def audit_records(state: CacheState, pinned: Iterable[Span]) -> None:
    """Raise unless the table and the tree agree. `pinned` are the ends of the pinned paths."""
    holders: dict[Span, set[int]] = {}
    require(state.table.is_sound(), "the table's counts match its cells")
    require(state.table.used == state.table.count(state.branches), "every used cell has a branch")
    for seq, branch in state.branches.items():
        require(not branch.tip.removed, "every branch ends in the tree")
        same = np.array_equal(state.table.tokens(seq), branch.tip.path_tokens())
        require(same, f"sequence {seq} has the same tokens in the table and in the tree")
        for span in branch.tip.ancestry():
            holders.setdefault(span, set()).add(seq)
    for root in state.tree.roots.values():
        seqs = {seq for seq, branch in state.branches.items() if branch.tip.root() is root}
        require(root.seqs == seqs, "every root knows its branches")

    refs = Counter(span for tip in pinned for span in tip.ancestry() if not span.removed)
    spans = list(state.tree.spans())
    require(len(spans) == state.tree.span_count, "the tree counts its spans")
    require(set(spans) >= holders.keys() | refs.keys(), "branches and pins lie along the tree")
    for span in spans:
        _audit_span(span)
        require(span.seqs == holders.get(span, set()), "a span names the branches that hold it")
        require(span.refs == refs[span], "a span counts the pins that pass through it")

    blocks = Counter(span.block for span in spans if span.block)
    require(all(block.spans == n for block, n in blocks.items()), "a block counts its spans")
    saved = sum(block.nbytes + n * SPAN_BYTES for block, n in blocks.items())
    saved += sum(span.checkpoint.nbytes for span in spans if span.checkpoint)
    require(saved == state.tree.saved_bytes, "the RAM tier counts all that it holds")


def _audit_span(span: Span) -> None:
    parent, block = span.parent, span.block
    require(parent and parent.children.get(span.key) is span, "parent and child know each other")
    assert parent is not None
    require(span.start == parent.end and not span.removed, "a span starts where its parent ends")
    require(0 < len(span.tokens) == span.end - span.start <= BLOCK_TOKENS, "a span fits a block")
    require(span.seqs or block, "every span is in some tier")
    require(
        not block or block.start <= span.start < span.end <= block.end, "a block covers its span"
    )
    require(parent.namespace in (span.namespace, SHARED), "only a shared pin bears grafts")
    marks = (span.private, span.approximate)
    if span.key < 0:
        require(any(marks), "a salted branch is private or approximate")
    else:
        first = span.tokens.item(0)
        key = first if parent.namespace == span.namespace else graft_key(span.namespace, first)
        require(span.key == key, "a child is filed under its first token")
        require(marks == (parent.private, parent.approximate), "a span inherits its marks")


def audit_engine(state: CacheState, engine: Engine) -> None:
    """Raise unless the engine holds what the table says."""
    for seq in range(state.pool.branches):
        same = state.table.ends_at(seq, engine.end(seq))
        require(same, f"sequence {seq} ends at the same position in the table and in the engine")
    if (cells := engine.attention_cells()) is not None:
        ours = [cell for cell in state.table.cells() if images.is_cell(cell.token)]
        same = Counter(cell.sequences for cell in ours) == Counter(seqs for _, seqs in cells)
        texts = Counter(  # where an image's cells lie is the model's own affair
            (state.table.position(min(cell.sequences), cell.position), cell.sequences)
            for cell in ours
            if cell.token < images.FIRST_ID
        )
        require(same and texts <= Counter(cells), "the table has the same cells as the engine")
