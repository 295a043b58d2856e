"""All that the cache knows, without the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.cells import CellTable
from llamaprefix.core.ghosts import Access
from llamaprefix.core.memory import Memory
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.tree import Tree

_ACTIVE_STEPS = 64  # an open stream that has sat out this many decodes counts as idle


@dataclass(frozen=True)
class Pool:
    """What the planner must know of the engine."""

    memory: Memory
    cells: int
    branches: int
    idle_cells_cost: bool  # attention spans every used cell, whoever holds it
    rollback: int = 0  # how many tokens of its last batch a sequence can take back
    defragments: bool = False  # attention is slower over cells that sequences have interleaved
    bearable_cells: int = 0  # where idle cells cost: how many a batch can have and still pay


class CacheState:
    """The cell table, the tree and the branches, which are changed only together.

    The planner reads it. Only the executor changes it, and each method records something that the
    engine has already done.
    """

    def __init__(self, pool: Pool, on_idle: Callable[[Span], None] = lambda span: None) -> None:
        self.pool = pool
        self.tree = Tree(on_idle)
        self.table = CellTable(pool.cells * (1 if pool.memory.has_cells else pool.branches))
        self.branches: dict[int, Branch] = {}
        self.steps = 0
        self.token_bytes = 0.0  # the size of a token's attention state, once it has been seen

    def is_active(self, branch: Branch) -> bool:
        """Whether a running request stepped on `branch` a moment ago."""
        running = branch.owner is not None and not branch.owner.finished
        return running and self.steps - branch.stepped < _ACTIVE_STEPS

    def has_room(self, branch: Branch, count: int) -> bool:
        """Whether `branch` can grow by `count` tokens with every other branch in place."""
        if len(self.branches) == 1:
            return self.table.used + count <= self.table.capacity
        others = (other.length for other in self.branches.values() if other is not branch)
        windows = self.pool.memory.window_cells(others)
        return max(self.table.used, windows + branch.length) + count <= self.table.capacity

    def is_quicker_in_turn(self, branches: list[Branch]) -> bool:
        """Whether `branches` would go faster in turn than in one batch."""
        if len(branches) < 2 or not self.pool.idle_cells_cost:
            return False
        most = max(branch.length for branch in branches) + 2 * self.pool.bearable_cells
        return self.table.used > most and self.table.count(b.seq for b in branches) > most

    def open(self, seq: int, handle: Handle) -> Branch:
        root = self.tree.root(SHARED if handle.graft else handle.namespace)
        branch = self.branches[seq] = Branch(seq, root)
        self.tree.hold(branch.tip, seq)
        return branch

    def fork(self, source: Branch, seq: int, length: int) -> Branch:
        branch = self.branches[seq] = Branch(seq, self.tree.boundary(source.tip, length))
        self.tree.hold(branch.tip, seq)
        self.table.seq_cp(source.seq, seq, length)
        return branch

    def restore(self, branch: Branch, below: Span, length: int) -> None:
        """`branch` has grown to `length` along the path to `below`."""
        tip = self.tree.boundary(below, length)
        gained = []
        for span in tip.ancestry():
            if span is branch.tip:
                break
            gained.append(span)
        for span in reversed(gained):
            span.seqs |= {branch.seq}
            self.table.append(branch.seq, span.tokens)
        branch.tip = tip

    def append(self, branch: Branch, handle: Handle, tokens: Tokens) -> None:
        self.table.append(branch.seq, tokens)
        tip = branch.tip
        private = not handle.store and not tip.private
        is_its_own = tip.used == handle.access.request and tip.ahead == handle.is_lookahead
        is_its_own &= tip.namespace == handle.namespace
        if not private and is_its_own and tip.can_grow(len(tokens)):
            branch.tip = handle.tip = self.tree.lengthen(tip, tokens)  # most generated tokens
        else:
            self._grow(branch, handle, tokens, private=private)

    def decode(self, branch: Branch, handle: Handle, tokens: Tokens) -> None:
        self.append(branch, handle, tokens)
        self.steps += 1
        branch.stepped = self.steps

    def append_moved(self, branch: Branch, handle: Handle, tokens: Tokens) -> None:
        """From its first move on, a branch is salted and approximate."""
        self.table.append(branch.seq, tokens)
        self._grow(branch, handle, tokens, moved=not branch.tip.approximate)

    def truncate(self, branch: Branch, length: int) -> None:
        self.table.seq_rm(branch.seq, length)
        self._move_tip(branch, length)

    def close(self, branch: Branch) -> None:
        branch.owner = None
        self.table.seq_rm(branch.seq, 0)
        self.tree.release(branch.tip, branch.seq, keep=None)
        del self.branches[branch.seq]

    def _move_tip(self, branch: Branch, length: int) -> None:
        old, branch.tip = branch.tip, self.tree.boundary(branch.tip, length)
        self.tree.release(old, branch.seq, keep=branch.tip)

    def _grow(
        self,
        branch: Branch,
        handle: Handle,
        tokens: Tokens,
        *,
        private: bool = False,
        moved: bool = False,
    ) -> None:
        start = branch.length
        tip = self.tree.extend(branch.tip, tokens, branch.seq, handle, salted=private or moved)
        first = tip
        for first in tip.ancestry():
            touch(first, handle.access)
            first.ahead = handle.is_lookahead
            first.private |= private
            first.approximate |= moved
            if first.start == start:
                break
        if first.key < 0:
            handle.keys = (first.key, *handle.keys)
        self.tree.merge_up(first)
        branch.tip = handle.tip = tip


def touch(span: Span, access: Access) -> None:
    if access.request > span.used:
        span.used, span.group = access.request, access.group_at(span.end)
        if span.parent is not None and len(siblings := span.parent.children) > 1:
            siblings[span.key] = siblings.pop(span.key)
    span.dead = False
