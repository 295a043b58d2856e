"""A branch is a path of the tree that is in the engine. A handle is a request's place in it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

from llamaprefix.core.ghosts import Access
from llamaprefix.core.span import Span
from llamaprefix.core.stored import Stored
from llamaprefix.core.tokens import NO_TOKENS, Tokens

next_moment = itertools.count(1).__next__  # puts requests and deletions in order


@dataclass(eq=False)
class Handle:
    """A request's ticket to the manager, from its first plan to its release.

    It reserves nothing: any other request may take its branch between two steps.
    """

    namespace: str = ""
    store: bool = True  # a deletion in its namespace turns it off
    began: int = field(default_factory=next_moment)
    access: Access = field(default_factory=Access)
    graft: int | None = None  # the length of the shared pin that it starts from, once that is known
    keys: tuple[int, ...] = ()  # the salted branches that it may enter
    prompt_length: int = 0
    branch: Branch | None = None
    tip: Span | None = None  # the end of what it last decoded
    checkpoints: dict[int, bool] = field(default_factory=dict)  # to save; True if only a spare
    on_disk: Stored | None = None  # as of its lookup
    new_from: int | None = None  # where its text begins that the cache had not seen
    is_lookahead: bool = False
    lookahead_length: int = 0  # of all that it is to decode
    finished: bool = False
    lost_work: bool = False  # it was once moved out, and RAM did not keep all of it

    def serves(self, other: Handle) -> bool:
        """Whether `other` could reuse what this one decodes."""
        return self.store and not self.keys and self.namespace == other.namespace

    def is_approximate(self) -> bool:
        return self.tip is not None and self.tip.approximate

    def held_tokens(self) -> Tokens:
        """What the tree still has of all that it decoded."""
        tip = self.tip and self.tip.last_held()
        return tip.path_tokens() if tip else NO_TOKENS

    def for_lookahead(self, length: int, *, is_outgrown: bool) -> Handle:
        """It counts as part of this finished request, so the eviction policy learns nothing.

        With `is_outgrown`, the chat goes on without the reply as this request decoded it.
        """
        access = replace(self.access, previous=self.access.request if is_outgrown else None)
        return Handle(
            self.namespace,
            began=self.began,
            access=access,
            is_lookahead=True,
            lookahead_length=length,
        )

    def resident(self) -> Branch | None:
        """Its branch, unless that was moved out or taken over."""
        return self.branch if self.branch and self.branch.owner is self else None


@dataclass(eq=False)
class Branch:
    """One of the engine's sequences, and the path of the tree that it holds."""

    seq: int
    tip: Span
    owner: Handle | None = None
    stepped: int = 0  # the number of the last decode that it took part in
    lowest: int = 0  # the lowest position that a sliding window still has
    defragmented: int = 0  # shared steps may have interleaved its cells from here on
    pinned: bool = False  # it holds a pin that RAM had no room for, and never changes

    @property
    def length(self) -> int:
        return self.tip.end
