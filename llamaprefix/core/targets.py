"""What `forget` is to delete, as a test that each tier applies to the paths that it holds."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from llamaprefix.core.tokens import Tokens, common_prefix


class Overlap(IntEnum):
    """How much of the target a path has. A path that is a `START` goes unless it is needed."""

    NONE = 0  # it is another conversation, though the two may begin alike
    START = 1  # it ends before the target does, as when its tail was evicted
    WHOLE = 2


Target = Callable[[Tokens], Overlap]


def starting_with(prefix: Tokens) -> Target:
    def overlap(path: Tokens) -> Overlap:
        common = common_prefix(path, prefix)
        if common == len(prefix):
            return Overlap.WHOLE
        return Overlap.START if common == len(path) else Overlap.NONE

    return overlap
