"""The planner reads the cache's state and decides how to serve a request. It changes nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from llamaprefix.core import images
from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.memory import Dense
from llamaprefix.core.plan import (
    Demand,
    Fetch,
    Fork,
    Load,
    Open,
    Plan,
    Repack,
    Restore,
    Step,
    SwapOut,
    Take,
)
from llamaprefix.core.policy import Policy, Rank
from llamaprefix.core.span import BLOCK_TOKENS, Span
from llamaprefix.core.state import CacheState
from llamaprefix.core.tokens import NO_TOKENS
from llamaprefix.core.tree import Match
from llamaprefix.errors import PinError

LEAST_SHARED = 16  # prompts that share less, such as a template's opening, get no checkpoint
_MOST_CHECKPOINT_GAP, _LEAST_CHECKPOINT_GAP = 4096, 256
_LEAST_BATCH = 5  # smaller batches gain too little to pay for idle cells, so that many must fit


@dataclass(frozen=True)
class _Route:
    """The way to `resume`: `keep` cells of `source`, then `restores`, then maybe a checkpoint."""

    resume: int = 0
    resident: int = 0
    source: Branch | None = None
    keep: int = 0
    restores: tuple[Restore, ...] = ()
    checkpoint: Span | None = None
    fetches: tuple[Fetch, ...] = ()  # what then comes from disk

    @property
    def restored(self) -> int:
        return self.restores[-1].stop if self.restores else self.keep


@dataclass(frozen=True)
class Planner:
    """Turns a `Demand` into a `Plan`: where to resume from, and which branches must make way.

    It owns nothing and changes nothing, so it also answers `lookup`. Only the manager makes one.
    """

    state: CacheState
    policy: Policy
    ram_bytes: int

    def plan(self, handle: Handle, demand: Demand) -> Plan:
        tokens = demand.tokens
        match = self.state.tree.match(handle.namespace, tokens, demand.keys, handle.graft or 0)
        route = self._route(handle, match, images.whole(tokens, min(match.length, demand.limit)))
        route = self._route_by_disk(handle, match, demand, route)

        leaving = self._leaving(handle, demand, route)
        staying = [branch for branch in self.state.branches.values() if branch not in leaving]
        free = min(set(range(self.state.pool.branches)) - {branch.seq for branch in staying})
        start: Take | Fork | Open
        if route.source is None:
            start = Open(free)
        elif route.source in leaving:
            start = Take(route.source, route.keep)
        else:
            start = Fork(route.source, free, route.keep)

        steps: list[Step] = [Repack()] if not staying and self._is_scattered(route) else []
        steps += route.restores
        steps += route.fetches
        if route.checkpoint is not None:
            steps.append(Load(route.checkpoint))
        swap_outs = tuple(SwapOut(branch) for branch in leaving if branch is not route.source)
        reach = route.resume, route.resident, route.restored
        return self._with_moves(Plan(swap_outs, start, tuple(steps), match, *reach, demand))

    def _with_moves(self, plan: Plan) -> Plan:
        """What matches but has no checkpoint is decoded, so that it has one the next time."""
        demand = plan.demand
        if demand.splice is None:
            return plan
        memory = Dense() if demand.cannot_shift else self.state.pool.memory
        moves = demand.splice.moves(demand.tokens, plan.matched, demand.limit, memory)
        if demand.cannot_shift:
            return replace(plan, misses_moves=bool(moves))
        return replace(plan, moves=moves)

    def _route(self, handle: Handle, match: Match, limit: int) -> _Route:
        """The furthest point up to `limit` that a branch or saved state can resume from."""
        memory = self.state.pool.memory
        checkpoint = None
        saved = limit
        if memory.needs_checkpoints:
            checkpoint = next(
                (s for s in match.spans[::-1] if s.checkpoint and s.end <= limit), None
            )
            saved = checkpoint.end if checkpoint else 0

        live = {
            b: depth for b, depth in self._depths(match, limit).items() if memory.resumes(b, depth)
        }
        if live and (resume := max(live.values())) >= saved:
            return _Route(resume, resume, self._source(handle, live, resume), resume)
        return replace(self._route_to_cells(handle, match, saved), checkpoint=checkpoint)

    def _route_to_cells(self, handle: Handle, match: Match, length: int) -> _Route:
        """How to get the attention state of the first `length` tokens, which are all held."""
        depths = self._depths(match, length)
        resident = max(depths.values(), default=0)
        restores: list[Restore] = []
        keep = length
        for span in reversed(match.spans):
            if span.start < keep and keep > resident:
                assert span.block is not None
                restores.append(Restore(span.block, keep))
                keep = span.block.start  # a block is restored from its start, or not at all
        source = self._source(handle, depths, keep) if keep else None
        return _Route(length, resident, source, keep, tuple(reversed(restores)))

    def _route_by_disk(self, handle: Handle, match: Match, demand: Demand, other: _Route) -> _Route:
        """`other`, unless the disk reaches further. Only what is not held is read."""
        stored, tokens = demand.stored, demand.tokens
        resume, fetches = images.whole(tokens, min(stored.length, demand.limit)), []
        if self.state.pool.memory.needs_checkpoints:
            usable = [piece for piece in stored.checkpoints if piece.end <= resume]
            resume = usable[-1].end if usable else 0
            fetches = [Fetch(piece, NO_TOKENS) for piece in usable[-1:]]
        if resume <= other.resume:
            return other
        exact = next((span.start for span in match.spans if span.key < 0), match.length)
        base = resume
        for piece in reversed(stored.blocks):
            if piece.start < base and base > exact:
                fetches.append(Fetch(piece, tokens[piece.start : base]))
                base = piece.start
        if base > exact:  # the lookup left these blocks out
            return other
        route = self._route_to_cells(handle, match, base)
        return replace(route, resume=resume, fetches=tuple(reversed(fetches)))

    def _depths(self, match: Match, limit: int) -> dict[Branch, int]:
        """How much of the match, up to `limit`, each branch holds."""
        depths: dict[Branch, int] = {}
        for span in reversed(match.spans):
            for seq in span.seqs if span.start < limit else ():
                depths.setdefault(self.state.branches[seq], min(span.end, limit))
        return depths

    def _source(self, handle: Handle, depths: dict[Branch, int], length: int) -> Branch:
        """Of the branches that hold `length` tokens, the one that is cheapest to go on in."""
        return min(
            (branch for branch, depth in depths.items() if depth >= length),
            key=lambda b: (b.owner is not handle, not self._is_idle(handle, b), b.length),
        )

    def _leaving(self, handle: Handle, demand: Demand, route: _Route) -> list[Branch]:
        """The branches that make way. If the source is one of them, it is taken over."""
        leaving: list[Branch] = []
        staying: list[Branch] = []
        for branch in self.state.branches.values():
            continued = branch is route.source and branch.length == route.keep
            may_leave = self._is_idle(handle, branch) and branch not in demand.reserved
            leaves = may_leave and (continued or self._is_in_the_way(branch))
            (leaving if leaves else staying).append(branch)

        staying.sort(
            key=lambda b: (b.pinned, b in demand.reserved, self._claim(handle, b)), reverse=True
        )
        while not self._fits(staying, demand, route):
            if staying[-1].pinned:
                raise PinError(
                    f"pinned prefixes that RAM has no room for leave too little of the engine's "
                    f"{self.state.pool.cells} cells for {len(demand.tokens)} tokens; release a "
                    "pin, or raise ram or pool_tokens"
                )
            leaving.append(staying.pop())
        return leaving

    def _is_idle(self, handle: Handle, branch: Branch) -> bool:
        return not branch.pinned and (branch.owner is handle or not self.state.is_active(branch))

    def _is_in_the_way(self, branch: Branch) -> bool:
        """Whether an idle branch slows the others down, and RAM could take it instead."""
        size = (branch.length + 1) * self.state.token_bytes
        return self.state.pool.idle_cells_cost and size < self.ram_bytes

    def _claim(self, handle: Handle, branch: Branch) -> tuple[bool, bool, Rank]:
        """The branch with the weakest claim is the first to leave the engine."""
        if not self._is_idle(handle, branch):
            return True, True, (0, -branch.owner.access.request if branch.owner else 0)
        return False, len(branch.tip.seqs) == 1, self.policy.rank(branch.tip)

    def _fits(self, staying: list[Branch], demand: Demand, route: _Route) -> bool:
        if not staying:
            return True
        if len(staying) >= self.state.pool.branches:
            return False
        ends = [step.block.end for step in route.restores] + [f.piece.end for f in route.fetches]
        shared, length = route.keep, max([len(demand.tokens), *ends])
        table = self.state.table
        source = route.source.seq if route.source else None

        def cells(branches: list[Branch]) -> int:
            return table.count((b.seq for b in branches), source, shared) + length - shared

        needs = {
            b: demand.reserved.needs[b.owner] for b in staying if b.owner in demand.reserved.needs
        }
        to_come = sum(needs.values())
        if needs and self.state.pool.idle_cells_cost:
            longest = max(length, *(branch.length + more for branch, more in needs.items()))
            others = cells(list(needs)) + to_come - longest
            if others * max(1, (_LEAST_BATCH - 1) / len(needs)) > self.state.pool.bearable_cells:
                return False
        windows = self.state.pool.memory.window_cells(branch.length for branch in staying)
        return max(cells(staying), windows + length) + to_come <= table.capacity

    def _is_scattered(self, route: _Route) -> bool:
        if route.source is None or not self.state.pool.idle_cells_cost:
            return False
        return self.state.table.extent(route.source.seq, route.keep) > route.keep + BLOCK_TOKENS


def checkpoint_gap(n_ctx: int, *, across_chats: bool) -> int:
    """About eight to a full context. A move ends at one, so text that others may take has more."""
    most = _MOST_CHECKPOINT_GAP // 8 if across_chats else _MOST_CHECKPOINT_GAP
    return min(max(n_ctx // 8, _LEAST_CHECKPOINT_GAP), most)


def checkpoints_for(
    start: int, length: int, parting: int, expected: tuple[int, ...], gap: int
) -> dict[int, bool]:
    """Where a prefill of [start, length) keeps checkpoints, and whether each is only a spare.

    They go where the prompt parts from another, where others are `expected` to part from it, and
    before its last token. Spares lie through a long text, `gap` apart.
    """
    spares = dict.fromkeys(range((start // gap + 1) * gap, length - gap // 4, gap), True)
    needed = [
        *expected,
        length - 1,
        *([parting] if start + LEAST_SHARED <= parting < length else []),
    ]
    return spares | {position: False for position in needed if position > start}
