"""The radix tree over token ids that indexes every tier, one root for each namespace.

- Every span is in the engine, in RAM, or both. One that is nowhere leaves with its subtree.
- A sequence holds a whole path from the root, and no span is longer than a block.
- Splitting and merging keep the *lower* object, so a reference to a span always means its end.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from llamaprefix.core.branch import Handle
from llamaprefix.core.sharing import SHARED, key_below
from llamaprefix.core.span import BLOCK_TOKENS, SPAN_BYTES, Block, Checkpoint, Span
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix

_SALTS = itertools.count(-1, -1)  # never reused: an open stream may outlive its tree


@dataclass(frozen=True)
class Match:
    """The first `length` tokens lie along `spans`. The last span may reach further."""

    spans: list[Span]
    length: int


class Tree:
    """Owns the spans, and counts the bytes saved on them. Only the manager's parts change it."""

    def __init__(self, on_idle: Callable[[Span], None] = lambda span: None) -> None:
        """`on_idle` hears of each span that may have become free to evict."""
        self.roots: dict[str, Span] = {}
        self.saved_bytes = 0
        self.span_count = 0
        self.removals = 0
        self._on_idle = on_idle

    def root(self, namespace: str) -> Span:
        if namespace not in self.roots:
            self.roots[namespace] = Span(namespace)
        return self.roots[namespace]

    def spans(self) -> Iterator[Span]:
        for root in self.roots.values():
            for child in root.children.values():
                yield from child.subtree()

    def tops(self) -> dict[str, list[Span]]:
        """The first spans of each namespace: under its own root, and grafted on shared pins."""
        tops: dict[str, list[Span]] = {}
        stack = list(self.roots.values())
        while stack:
            parent = stack.pop()
            for child in parent.children.values():
                if parent.parent is None or child.namespace != parent.namespace:
                    tops.setdefault(child.namespace, []).append(child)
                if child.namespace == SHARED:
                    stack.append(child)
        return tops

    def match(
        self, namespace: str, tokens: Tokens, keys: Sequence[int] = (), graft: int = 0
    ) -> Match:
        """The longest held prefix of `tokens`, entering the salted branches in `keys`.

        `graft` is the length of the shared pin that they start with, if there is one.
        """
        spans: list[Span] = []
        length, total = 0, len(tokens)
        span = self.roots.get(SHARED if graft else namespace)
        while span is not None and length == span.end and length < total:
            key = tokens.item(length)
            if span.namespace != namespace:
                key = key_below(span, key, namespace, graft)
            if keys:
                key = next((salt for salt in keys if salt in span.children), key)
            if (span := span.children.get(key)) is None:
                break
            if span.tokens.tobytes() == tokens[length : span.end].tobytes():  # sooner than arrays
                length = span.end
            elif common := common_prefix(span.tokens, tokens[length:]):
                length += common
            else:
                break
            spans.append(span)
        return Match(spans, length)

    def boundary(self, below: Span, position: int) -> Span:
        """The span that ends at `position` on the path to `below`, split off if need be."""
        span = below
        while span.parent is not None and span.start >= position:
            span = span.parent
        return span if span.end == position else self._split(span, position)

    def extend(
        self, tip: Span, tokens: Tokens, seq: int, handle: Handle, *, salted: bool = False
    ) -> Span:
        """Record that `seq`, which ends at `tip`, now holds `tokens` too. Returns its new tip."""
        while len(tokens):
            key = next(_SALTS) if salted else int(tokens[0])
            if tip.namespace != handle.namespace and not salted:
                key = key_below(tip, key, handle.namespace, handle.graft or 0)
            if (child := tip.children.get(key)) is None:
                child = self._add(tip, key, tokens[:BLOCK_TOKENS].copy(), handle.namespace)
            else:
                child = self.boundary(child, child.start + common_prefix(child.tokens, tokens))
            child.seqs |= {seq}
            tip, tokens, salted = child, tokens[len(child.tokens) :], False
        return tip

    def lengthen(self, tip: Span, tokens: Tokens) -> Span:
        """As `extend` and then `merge_up`, in one move. `tip` must be able to grow."""
        parent, joined = tip.parent, np.concatenate((tip.tokens, tokens))
        assert parent is not None
        span = Span(tip.namespace, parent, tip.key, joined, tip.start, tip.start + len(joined))
        span.seqs, span.private, span.approximate = tip.seqs, tip.private, tip.approximate
        span.used, span.group, span.hits, span.ahead = tip.used, tip.group, tip.hits, tip.ahead
        parent.children[tip.key] = span
        tip.removed, tip.tokens = True, NO_TOKENS
        return span

    def hold(self, tip: Span, seq: int) -> None:
        """Record that `seq` holds the path to `tip`."""
        for span in (*tip.ancestry(), tip.root()):
            span.seqs |= {seq}

    def release(self, tip: Span, seq: int, keep: Span | None) -> None:
        """Record that `seq` now ends at `keep`, or is gone, and prune what is left nowhere."""
        span: Span | None = tip
        while span is not None and span is not keep:
            span.seqs -= {seq}
            self._tidy(span)
            span = span.parent

    def add_refs(self, tip: Span, count: int) -> None:
        """Keep the path to `tip` from eviction, or with a negative count let it go."""
        for span in tip.ancestry():
            span.refs += count
            if span is tip or not span.children:
                self._on_idle(span)

    def set_block(self, span: Span, block: Block | None) -> None:
        if (old := span.block) is not None:
            old.spans -= 1
            self.saved_bytes -= SPAN_BYTES + (0 if old.spans else old.nbytes)
        if block is not None:
            self.saved_bytes += SPAN_BYTES + (0 if block.spans else block.nbytes)
            block.spans += 1
        span.block = block

    def set_checkpoint(self, span: Span, checkpoint: Checkpoint | None) -> None:
        self.saved_bytes -= span.checkpoint.nbytes if span.checkpoint else 0
        self.saved_bytes += checkpoint.nbytes if checkpoint else 0
        span.checkpoint = checkpoint

    def drop_block(self, span: Span) -> None:
        self.set_block(span, None)
        self._tidy(span)

    def remove(self, top: Span) -> None:
        """Take `top` and all below it out of the tree. No sequence may hold it."""
        assert top.parent is not None and not top.seqs
        del top.parent.children[top.key]
        self.removals += 1
        for span in top.subtree():
            self.set_checkpoint(span, None)
            self._retire(span)
        self._tidy(top.parent)

    def free(self) -> None:
        """Give back the memory now, since the garbage collector is slow to find cycles."""
        for span in list(self.spans()):
            span.block = span.checkpoint = None
            span.children = {}

    def merge_up(self, span: Span) -> None:
        """Take in the parent if nothing sets the two apart, as after decoding one more token."""
        parent = span.parent
        if (
            parent is None
            or parent.parent is None
            or span.key < 0
            or span.namespace != parent.namespace
            or len(parent.children) > 1
            or parent.checkpoint is not None
            or parent.sealed
            or parent.warmed
            or parent.ahead != span.ahead
            or parent.block is not span.block
            or (parent.seqs, parent.refs, parent.used) != (span.seqs, span.refs, span.used)
            or span.end - parent.start > BLOCK_TOKENS
        ):
            return
        span.tokens, span.hits = np.concatenate([parent.tokens, span.tokens]), parent.hits
        span.parent, span.key, span.start = parent.parent, parent.key, parent.start
        parent.parent.children[parent.key] = span
        self._retire(parent)

    def _add(self, parent: Span, key: int, tokens: Tokens, namespace: str) -> Span:
        span = Span(namespace, parent, key, tokens, parent.end, parent.end + len(tokens))
        span.private, span.approximate = parent.private, parent.approximate
        parent.children[key] = span
        self.span_count += 1
        return span

    def _split(self, span: Span, position: int) -> Span:
        assert span.parent is not None and span.start < position < span.end
        head, tail = np.split(span.tokens, [position - span.start])
        upper = replace(span, tokens=head.copy(), end=position, block=None, checkpoint=None)
        upper.sealed = upper.warmed = False
        self.set_block(upper, span.block)
        span.parent.children[span.key] = upper
        span.parent, span.key, span.tokens, span.start = upper, int(tail[0]), tail.copy(), position
        upper.children = {span.key: span}
        self.span_count += 1
        return upper

    def _retire(self, span: Span) -> None:
        """A retired span keeps its parent, so that references taken through it can be let go."""
        self.set_block(span, None)
        span.removed, span.tokens, span.children = True, NO_TOKENS, {}
        self.span_count -= 1

    def _tidy(self, span: Span) -> None:
        if span.seqs or span.removed:
            return
        if span.parent is None:
            if not span.children:
                del self.roots[span.namespace]
                span.removed = True
        elif span.block is None:
            self.remove(span)
        elif not span.children:
            self._on_idle(span)
