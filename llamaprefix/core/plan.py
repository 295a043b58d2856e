"""What the planner is asked, and the operations that it answers with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.core.span import Block, Span
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.tree import Match


@dataclass(frozen=True)
class Cutout:
    """A cached path is the request with `gap` more tokens at `start`, as far as `source` goes."""

    source: Tokens
    keys: tuple[int, ...]
    start: int
    gap: int


@dataclass(frozen=True)
class Piece:
    """A block of [start, end) on disk, or a checkpoint if the two are equal."""

    id: int
    address: bytes
    start: int
    end: int


@dataclass(frozen=True)
class Stored:
    """What the disk has of a prompt: blocks that cover `length` tokens, and checkpoints."""

    length: int = 0
    blocks: tuple[Piece, ...] = ()
    checkpoints: tuple[Piece, ...] = ()
    beyond: tuple[int, ...] = ()  # how the last block goes on, where the prompt doesn't


@dataclass(frozen=True, eq=False)
class Company:
    """The running requests that should stay in the engine, and the cells that each will add."""

    needs: Mapping[Cursor | None, int]

    @property
    def cells(self) -> int:
        return sum(self.needs.values())

    def __contains__(self, branch: Branch) -> bool:
        return branch.owner in self.needs


ALONE = Company({})


@dataclass(frozen=True)
class Demand:
    """Make `tokens` resident, reusing at most `limit` of them."""

    tokens: Tokens
    limit: int
    cutout: Cutout | None = None
    stored: Stored = Stored()
    company: Company = ALONE


@dataclass(frozen=True)
class Park:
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


@dataclass(frozen=True)
class Shift:
    """Remove [start, start + gap) and move the rest down."""

    start: int
    gap: int


Step = Repack | Restore | Load | Fetch | Shift


@dataclass(frozen=True)
class Plan:
    """Apply `parks`, `start` and `steps` in turn. What lies past `reused` is then decoded."""

    parks: tuple[Park, ...]
    start: Take | Fork | Open
    steps: tuple[Step, ...]
    match: Match
    resume: int  # how far the branch reaches before any shift
    resident: int  # how much of that was in the engine already
    held: int  # how much was in the engine or in RAM
    stored: Stored

    def displaces(self, company: Company) -> bool:
        is_taken = isinstance(self.start, Take) and self.start.branch in company
        return is_taken or any(park.branch in company for park in self.parks)

    @property
    def shift(self) -> Shift | None:
        return next((step for step in self.steps if isinstance(step, Shift)), None)

    @property
    def reused(self) -> int:
        return self.resume - (self.shift.gap if self.shift else 0)
