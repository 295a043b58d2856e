"""One strategy for each kind of memory: from where can a sequence go on?"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol


class Reach(Protocol):
    """The positions [lowest, length) that a sequence still has in every layer."""

    @property
    def lowest(self) -> int: ...
    @property
    def length(self) -> int: ...


@dataclass(frozen=True)
class Memory:
    name: ClassVar[str]
    needs_checkpoints: ClassVar[bool] = True  # else saved blocks alone resume at any token
    has_cells: ClassVar[bool] = True  # tokens take room in the pool
    rewinds: ClassVar[bool] = True  # the last few tokens can be taken back

    @property
    def window_size(self) -> int:
        return self.window if isinstance(self, SlidingWindow) else 0

    def resumes(self, branch: Reach, position: int) -> bool:
        """Whether `branch`, cut back to `position`, is as if it had never gone further."""
        raise NotImplementedError

    def window_cells(self, lengths: Iterable[int]) -> int:
        """The cells that branches of these lengths need even where they share a prefix."""
        return 0


@dataclass(frozen=True)
class Dense(Memory):
    name = "dense"
    needs_checkpoints = False

    def resumes(self, branch: Reach, position: int) -> bool:
        return True


@dataclass(frozen=True)
class SlidingWindow(Memory):
    name = "swa"
    window: int

    def resumes(self, branch: Reach, position: int) -> bool:
        return position == branch.length or branch.lowest <= max(0, position - self.window + 1)

    def window_cells(self, lengths: Iterable[int]) -> int:
        return sum(min(length, self.window) for length in lengths)


@dataclass(frozen=True)
class Recurrent(Memory):
    name = "recurrent"
    has_cells = False
    rewinds = False

    def resumes(self, branch: Reach, position: int) -> bool:
        return position == branch.length


@dataclass(frozen=True)
class Hybrid(SlidingWindow):
    """Recurrent layers beside attention layers, which have a window unless it is 0."""

    name = "hybrid"
    rewinds = False

    def resumes(self, branch: Reach, position: int) -> bool:
        return position == branch.length


@dataclass(frozen=True)
class WholeSequences(Recurrent):
    """A memory that can't be cut into ranges. Each checkpoint is a copy of the whole sequence."""

    name = "whole sequences"
