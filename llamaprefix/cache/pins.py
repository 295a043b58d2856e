"""Keeping pinned prefixes: in RAM if they fit there, else in a branch of their own."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from llamaprefix.cache.executor import Executor
from llamaprefix.core.branch import Branch
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.engine.projector import Images
from llamaprefix.errors import PinError


@dataclass(eq=False)
class PinnedPrefix:
    """One pinned prefix, however many pins it has."""

    namespace: str
    tokens: Tokens
    images: Images
    count: int = 0
    tip: Span | None = None
    branch: Branch | None = None
    was_kept: bool = False  # else its first decoding is still under way

    def is_kept(self, executor: Executor) -> bool:
        """A fault, or external state, can lose a pinned prefix. It is then decoded again."""
        if self.tip is None or self.tip.removed:
            return False
        if self.branch is not None:
            return executor.state.branches.get(self.branch.seq) is self.branch
        return self.tip.checkpoint is not None or not executor.memory.needs_checkpoints

    def keep(self, executor: Executor, branch: Branch) -> None:
        """Hold on to what `branch` ends with."""
        self.let_go(executor)
        if not self.count:  # it was forgotten while it was being decoded
            return
        self.tip, self.was_kept = branch.tip, True
        executor.tree.add_refs(branch.tip, 1)
        if (
            branch.length * executor.state.token_bytes <= executor.ram.budget
            and executor.save_blocks(branch, 0, branch.length, shared=True)
            and executor.checkpoint(branch)
        ):
            return
        pinned = sum(other.pinned for other in executor.state.branches.values())
        if pinned + 1 >= executor.state.pool.branches:
            self.let_go(executor)
            raise PinError(
                f"no room to pin {branch.length} more tokens: they don't fit the RAM budget of "
                f"{executor.ram.budget} bytes beside the other pins, and the engine has no "
                "sequence to spare; release a pin or raise ram"
            )
        self.branch, branch.pinned, branch.owner = branch, True, None

    def saved_bytes(self) -> float:
        if self.tip is None or self.branch is not None:
            return math.inf if self.branch else self.count
        own = [span for span in self.tip.ancestry() if span.namespace == self.namespace]
        saved = {*(span.checkpoint for span in own[:1]), *(span.block for span in own)}
        return 1 + sum(state.nbytes for state in saved if state is not None)

    def let_go(self, executor: Executor) -> None:
        if self.branch is not None:
            self.branch.pinned = False
        if self.tip is not None:
            executor.tree.add_refs(self.tip, -1)
        self.tip = self.branch = None


class Pins:
    """The pinned prefixes of every namespace. Only the manager's operations change it."""

    def __init__(self) -> None:
        self._prefixes: dict[tuple[str, bytes], PinnedPrefix] = {}
        self._shared: tuple[PinnedPrefix, ...] = ()

    def add(self, namespace: str, tokens: Tokens, images: Images) -> PinnedPrefix:
        """Count one more pin on the prefix."""
        key = namespace, tokens.tobytes()
        prefix = self._prefixes.setdefault(key, PinnedPrefix(namespace, tokens, images))
        prefix.count += 1
        if namespace == SHARED and prefix not in self._shared:
            self._shared += (prefix,)
        return prefix

    def graft_for(self, namespace: str, tokens: Tokens) -> int:
        """The length of the longest shared pin that `tokens` start with. It takes no lock."""
        pins = (each.tokens for each in self._shared if each.was_kept and namespace != SHARED)
        return max((len(pin) for pin in pins if common_prefix(pin, tokens) == len(pin)), default=0)

    def count_down(self, executor: Executor, prefix: PinnedPrefix) -> None:
        if prefix.count == 1:
            self.drop(executor, [prefix])
        elif prefix.count:
            prefix.count -= 1

    def all(self) -> list[PinnedPrefix]:
        return list(self._prefixes.values())

    def tips(self) -> list[Span]:
        return [prefix.tip for prefix in self._prefixes.values() if prefix.tip is not None]

    def lost(self, executor: Executor) -> list[PinnedPrefix]:
        return [prefix for prefix in self.all() if prefix.was_kept and not prefix.is_kept(executor)]

    def lapse(self) -> None:
        """The tree that the pins pointed into is gone."""
        for prefix in self._prefixes.values():
            prefix.tip = prefix.branch = None

    def drop(self, executor: Executor, prefixes: Iterable[PinnedPrefix]) -> None:
        """Release them, however many pins they have."""
        for prefix in prefixes:
            if prefix.count:
                prefix.let_go(executor)
                prefix.count = 0
                del self._prefixes[prefix.namespace, prefix.tokens.tobytes()]
                self._shared = tuple(each for each in self._shared if each is not prefix)
