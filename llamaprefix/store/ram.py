"""The RAM tier: saved state hangs on the tree's spans, and this keeps it within the budget."""

from __future__ import annotations

from llamaprefix.core.eviction import (
    Candidates,
    Leaves,
    checkpoint_worth,
    has_spare_checkpoint,
    live_children,
    tail_worth,
)
from llamaprefix.core.ghosts import Access
from llamaprefix.core.policy import HIGHEST, Policy, Rank
from llamaprefix.core.span import Span
from llamaprefix.core.state import CacheState, Pool, touch


class RamTier:
    """Owns the budget and the queues of what may be evicted. Only the manager's parts call it."""

    def __init__(self, pool: Pool, budget: int, policy: Policy) -> None:
        self.budget = budget
        self.policy = policy
        self.evictions = 0
        self._leaves = Leaves(policy)
        self._spares = Candidates(checkpoint_worth, has_spare_checkpoint)
        self.state = CacheState(pool, on_idle=self._offer)

    def make_room(self, nbytes: int, span: Span) -> bool:
        """Free `nbytes` for `span`, but not at the cost of anything that outranks it."""
        if nbytes > self.budget:
            return False
        rank = HIGHEST if span.refs else self.policy.rank(span)
        while self.state.tree.saved_bytes + nbytes > self.budget:
            if not (self._evict_one(rank) or self._drop_a_copy(span)):
                return False
        return True

    @property
    def free_bytes(self) -> int:
        return self.budget - self.state.tree.saved_bytes

    def enforce_budget(self) -> None:
        """Splitting a saved span adds bookkeeping, which can tip a full tier over."""
        tree = self.state.tree
        while tree.saved_bytes > self.budget:
            if not self._evict_one(HIGHEST):
                saved = (span for span in tree.spans() if span.block)
                tree.drop_block(min(saved, key=lambda s: (s.refs, not s.seqs, -s.end)))

    def note_access(self, parting: Span, outgrown: int, access: Access) -> None:
        """A request has matched the path to `parting`, and needs no checkpoint up to `outgrown`."""
        for span in parting.ancestry():
            if span.used < access.request:
                span.hits += 1
                span.ahead = False
            touch(span, access)
            if span.end <= outgrown:
                self.mark_spare(span)
        self._leaves.offer(parting)
        for tail in parting.recent_children():
            if tail.used == access.previous:
                self.mark_dead(tail)

    def mark_spare(self, span: Span) -> None:
        if span.checkpoint is not None:
            span.checkpoint.spare = True
            self._spares.offer(span)

    def mark_dead(self, tail: Span) -> None:
        for span in tail.subtree():
            span.dead = True
            self._leaves.offer(span)

    def _offer(self, span: Span) -> None:
        self._leaves.offer(span)
        self._spares.offer(span)

    def _drop_a_copy(self, saving: Span) -> bool:
        """Give up a block that is also in the engine, unless it is on the way to `saving`."""
        for branch in self.state.branches.values():
            for span in branch.tip.ancestry():
                if span.refs or span.seqs & saving.seqs:
                    break
                if span.block:
                    self.state.tree.drop_block(span)
                    return True
        return False

    def _evict_one(self, rank: Rank) -> bool:
        """Evict the coldest leaf, or a spare checkpoint if that saves less work for its bytes."""
        leaf, spare = self._leaves.lowest(), self._spares.lowest()
        if leaf is not None and self.policy.rank(leaf) > rank:
            leaf = None
        if spare is not None and (
            checkpoint_worth(spare) < tail_worth(leaf)
            if leaf is not None
            else live_children(spare) < 2 or rank == HIGHEST
        ):
            self.state.tree.set_checkpoint(spare, None)
        elif leaf is not None:
            self.state.tree.remove(leaf)
        else:
            return False
        self.evictions += 1
        return True
