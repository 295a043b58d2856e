"""The cached texts whose state a prompt might take by moves."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llamaprefix.core.span import Span
from llamaprefix.core.stored import NOTHING_STORED, Stored
from llamaprefix.core.tokens import Tokens

UNSTABLE = 16  # the end of a prompt, which a template may rewrite once it is history


@dataclass(frozen=True, eq=False)
class Source:
    """A path of the tree, to `tip`, or else one that is `stored` on disk."""

    tokens: Tokens
    prompt_end: int  # of its last prompt, without the unstable end
    may_be_own: bool = True  # else the request is known to be of another chat
    first: int = 0  # what comes before is a shared pin's, and is never moved
    checkpoints: Sequence[int] = ()
    tip: Span | None = None
    stored: Stored = NOTHING_STORED

    @property
    def is_exact(self) -> bool:
        return self.tip is None or not self.tip.approximate


def likely_prompt_end(tokens: Tokens, ends_a_turn: Callable[[Tokens], bool]) -> int:
    """For a text whose prompts are not known: where its last turn ended."""
    after = bisect.bisect(range(len(tokens)), False, key=lambda n: not ends_a_turn(tokens[n:]))
    return after - 1 if after > 1 else len(tokens) - UNSTABLE
