"""What the disk holds of a prompt, as the planner sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from llamaprefix.core.span import Blob
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.errors import StateError


@dataclass(frozen=True)
class Piece:
    """A block of [start, end) on disk, or a checkpoint if the two are equal."""

    id: int
    address: bytes
    start: int
    end: int
    is_of_other_kernel: bool = False  # its values are in that attention kernel's order


@dataclass(frozen=True, eq=False)
class Stored:
    """The answer to a lookup. It lists only the pieces that end at `after` or later."""

    tokens: Tokens = field(default_factory=NO_TOKENS.view)  # the longest prefix that is stored
    blocks: tuple[Piece, ...] = ()
    checkpoints: tuple[Piece, ...] = ()
    beyond: tuple[int, ...] = ()  # how the last block goes on, where the prompt doesn't
    after: int = 0
    scope: tuple[str, int] | None = None  # the namespace that was asked, and the graft in it
    as_of: int = 0  # how many writes this process had written
    similar: tuple[Stored, ...] = ()  # other texts, whose state might be moved into the prompt

    @property
    def length(self) -> int:
        return len(self.tokens)


NOTHING_STORED = Stored()
Blobs = dict[Piece, Blob]  # state that has been read from disk


class DamagedPiece(StateError):
    """A piece failed its checksum, or llama.cpp refused it."""

    def __init__(self, message: str, piece: Piece) -> None:
        super().__init__(message)
        self.piece = piece
