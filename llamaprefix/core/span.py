"""A node of the tree, and the saved state that it can carry."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.tokens import NO_TOKENS, Tokens

Blob = NDArray[np.uint8]

BLOCK_TOKENS = 256
SPAN_BYTES = 1024  # what the Python objects behind one saved span weigh, rounded up
SAVED_BYTES = 256  # the same for one block or checkpoint
_RECENT = 64


def block_bytes(blob_bytes: int, tokens: int) -> int:
    """What a block costs the RAM budget: its state, its token ids and its bookkeeping."""
    return blob_bytes + 4 * tokens + SAVED_BYTES


@dataclass(eq=False, slots=True)
class Block:
    """The attention state of positions [start, end). Both halves of a split span share it."""

    start: int
    end: int
    blob: Blob
    spans: int = 0

    @property
    def nbytes(self) -> int:
        return block_bytes(self.blob.nbytes, self.end - self.start)


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The window or recurrent state at the end of a span. It can't be split."""

    blob: Blob
    spare: bool = False  # not where its chat will go on from

    @property
    def nbytes(self) -> int:
        return self.blob.nbytes + SAVED_BYTES


@dataclass(eq=False, slots=True, repr=False)
class Span:
    """The tokens at positions [start, end) of every path that passes through here.

    A child's key is its first token. A *salted* span has a negative key instead, so that only
    a request which knows the key can match it: that is where private and moved state hangs.
    sharing.py has the key of a span that is grafted on a shared pin.
    """

    namespace: str
    parent: Span | None = None
    key: int = 0
    tokens: Tokens = field(default_factory=NO_TOKENS.view)
    start: int = 0
    end: int = 0
    children: dict[int, Span] = field(default_factory=dict)  # the last visited comes last

    seqs: frozenset[int] = frozenset()  # the engine's sequences that hold it
    block: Block | None = None
    checkpoint: Checkpoint | None = None
    refs: int = 0  # pins and running plans whose path passes through here
    written: int = 0  # the store's generation when it was last written to disk
    removed: bool = False
    sealed: bool = False  # a remembered chat ends here, so it is never merged away
    warmed: bool = False  # the same for a warmed prefix, which is an entry in its own right

    private: bool = False  # lives only as long as the request that decoded it
    approximate: bool = False  # moved, or decoded on top of moved state
    ahead: bool = False  # decoded by lookahead, and not yet reused by a request

    used: int = 0  # the number of the last request that passed through
    dated: float | None = None  # a time just after its last use, once `Expiry` has seen it
    hits: int = 0  # how many requests have matched it
    group: int = 0  # what the policy likens it to, as of that request
    dead: bool = False  # a reply that its own chat went on without

    def ancestry(self) -> Iterator[Span]:
        """This span and those above it, without the root."""
        span = self
        while span.parent is not None:
            yield span
            span = span.parent

    def last_held(self) -> Span | None:
        """This span, or the nearest above it that has not been removed."""
        return next((span for span in self.ancestry() if not span.removed), None)

    def can_grow(self, count: int) -> bool:
        """Whether one sequence alone ends here, and nothing else depends on where that is."""
        return (
            len(self.seqs) == 1
            and 0 < len(self.tokens) <= BLOCK_TOKENS - count
            and not (self.children or self.block or self.checkpoint or self.refs)
            and not (self.sealed or self.warmed or self.dead)
        )

    def recent_children(self) -> Iterator[Span]:
        """The latest few, latest first. A system prompt can have thousands."""
        return itertools.islice(reversed(self.children.values()), _RECENT)

    def path(self) -> list[Span]:
        return list(self.ancestry())[::-1]

    def root(self) -> Span:
        span = self
        while span.parent is not None:
            span = span.parent
        return span

    def path_tokens(self) -> Tokens:
        return np.concatenate([NO_TOKENS, *(span.tokens for span in self.path())])

    def subtree(self) -> Iterator[Span]:
        """This span and all below it, parents first."""
        stack = [self]
        while stack:
            span = stack.pop()
            stack += span.children.values()
            yield span
