"""What the planner is asked, and the operations that it answers with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.span import Block, Span
from llamaprefix.core.splicing import Move, Splice
from llamaprefix.core.stored import NOTHING_STORED, Piece, Stored
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.tree import Match


@dataclass(frozen=True, eq=False)
class Reservation:
    """The running requests that should stay in the engine, and the cells that each will add."""

    needs: Mapping[Handle | None, int]

    def __contains__(self, branch: Branch) -> bool:
        return branch.owner in self.needs


@dataclass(frozen=True)
class Demand:
    """Make `tokens` resident, reusing at most `limit` of them."""

    tokens: Tokens
    limit: int
    keys: tuple[int, ...] = ()  # the salted branches that it may enter
    stored: Stored = NOTHING_STORED
    reserved: Reservation = field(default_factory=lambda: Reservation({}))
    splice: Splice | None = None
    cannot_shift: str = ""  # why the splice may only be reported


@dataclass(frozen=True)
class SwapOut:
    """Save what only this branch holds, and take it out of the engine."""

    branch: Branch


@dataclass(frozen=True)
class Take:
    """Go on in this branch from `length`, after saving what only it holds beyond."""

    branch: Branch
    length: int


@dataclass(frozen=True)
class Fork:
    """Go on in a new branch that shares the first `length` cells of `source`."""

    source: Branch
    seq: int
    length: int


@dataclass(frozen=True)
class Open:
    """Go on in a new, empty branch."""

    seq: int


@dataclass(frozen=True)
class Repack:
    """Move the branch's cells down to the start of the pool."""


@dataclass(frozen=True)
class Restore:
    """Append the block's positions below `stop`."""

    block: Block
    stop: int


@dataclass(frozen=True)
class Load:
    """Put back the checkpoint at the end of `span`."""

    span: Span


@dataclass(frozen=True)
class Fetch:
    """Read a piece from disk: a checkpoint, or a block whose first positions are `tokens`."""

    piece: Piece
    tokens: Tokens


Step = Repack | Restore | Load | Fetch


@dataclass(frozen=True)
class Plan:
    """Apply `swap_outs`, `start` and `steps` in turn. What lies past `reused` is then decoded,
    but for the `moves`.
    """

    swap_outs: tuple[SwapOut, ...]
    start: Take | Fork | Open
    steps: tuple[Step, ...]
    match: Match
    reused: int  # how far the branch then reaches
    resident: int  # how much of that was in the engine already
    held: int  # how much was in the engine or in RAM
    demand: Demand
    moves: Sequence[Move] = ()
    misses_moves: bool = False  # it would have some, but for `demand.cannot_shift`

    def displaces(self, reserved: Reservation) -> bool:
        is_taken = isinstance(self.start, Take) and self.start.branch in reserved
        return is_taken or any(swap_out.branch in reserved for swap_out in self.swap_outs)

    @property
    def matched(self) -> int:
        """The longest prefix in any tier, whether or not it can be resumed from."""
        return max(self.match.length, self.demand.stored.length)

    @property
    def pieces(self) -> list[Piece]:
        """What it reads from disk."""
        moved = (piece for move in self.moves for piece in move.pieces)
        return [*(step.piece for step in self.steps if isinstance(step, Fetch)), *moved]

    @property
    def lacks_lookup(self) -> bool:
        """Whether the disk may have more to give, in the part that the lookup left out."""
        stored = self.demand.stored
        return self.reused < min(stored.after, stored.length, self.demand.limit)
