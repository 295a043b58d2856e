"""Exclusive access to the engine, for unknown handlers, embeddings and loaded state."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import DISOWNED, ExternalState, KVCacheManager
from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.batch import Run
from llamaprefix.engine.protocol import Logits
from llamaprefix.errors import StateError


@dataclass(frozen=True)
class _Reach:
    lowest: int
    length: int


class ExclusiveAccess:
    """Gives the whole engine to `ExternalState`, in sequence 0 as stock code expects.

    Every branch is swapped out first, and nothing that is decoded here is cached. The next request
    takes the engine back. Any thread may call it; to go on using the context directly, hold the
    manager's `lock.mutex` from before the call.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager

    def isolate(self, branch: Branch | None) -> None:
        """Make the engine look as stock's would: with that branch alone, as sequence 0."""
        self._manager.change(partial(Executor.isolate, branch=branch) if branch else self._empty)

    def begin(self) -> ExternalState:
        """New external state, which starts as what `isolate` has just left."""
        external = ExternalState()

        def hand_over(executor: Executor) -> None:
            branch = executor.state.branches.get(0)
            if branch is not None:
                executor.save(branch, 0)
            self._manager.external = weakref.ref(external)
            if branch is not None:
                executor.state.close(branch)

        self._manager.change(hand_over)
        return external

    def adopt(
        self, handle: Handle, evaluated: int, length: int
    ) -> tuple[ExternalState, Logits | None]:
        """New external state, for what other code added to the handle's tokens in sequence 0."""
        external = ExternalState()

        def hand_over(executor: Executor) -> Logits | None:
            manager = self._manager
            if manager.external is not DISOWNED or executor.engine.end(0) != length:
                raise StateError(f"n_tokens is {length}, but fewer tokens have been evaluated")
            if evaluated and manager.disowned_from is not handle:
                raise StateError(
                    "other code added to sequence 0, which held another request's tokens; "
                    "read llm.ctx again before driving the context directly"
                )
            for seq in range(1, executor.state.pool.branches):
                executor.engine.remove(seq)
            manager.external = weakref.ref(external)
            return executor.engine.last_logits()

        return external, self._manager.change(hand_over)

    def was_edited(self, handle: Handle, length: int) -> bool:
        """Whether other code has had the handle's sequence, and left it that long."""
        manager = self._manager
        return manager.call(
            lambda: (
                manager.external is DISOWNED
                and manager.disowned_from is handle
                and manager.engine.end(0) == length
            )
        )

    def show(self, handle: Handle, length: int, is_shared: Callable[[], bool]) -> bool:
        """Leave only the handle's first `length` tokens or more in the engine, as stock would.

        It does nothing while another request runs, or the engine is not ours. It returns False if
        the engine lacks those tokens.
        """

        def arrange(executor: Executor) -> bool:
            branch = handle.resident()
            if self._manager.external is None:
                executor.engine.hand_over()
            if is_shared() or self._manager.external is not None:
                return True
            if length > (branch.length if branch else 0):
                return False
            if (branch := executor.isolate(branch)) is not None and handle.finished:
                executor.save(branch, 0)  # other code may be about to overwrite it
            return True

        return self._manager.change(arrange)

    def copy(self, external: ExternalState) -> ExternalState:
        def save(executor: Executor) -> ExternalState:
            self._bring_in(executor, external)
            return ExternalState(executor.engine.save_sequence(0))

        return self._manager.change(save)

    def check_loaded(self, length: int) -> None:
        """Raise unless sequence 0 reaches as far as the state that was just loaded says."""
        end = self._manager.call(lambda: self._manager.engine.end(0))
        if not length <= end <= self._manager.n_ctx:
            raise StateError(f"it has {length} tokens, but cells up to position {end}")

    def resume(self, external: ExternalState) -> None:
        self._manager.change(lambda executor: self._bring_in(executor, external))

    def rewind(self, external: ExternalState, length: int) -> bool:
        """Cut the state back to `length`, if it can go on from there."""
        return self._manager.change(lambda executor: self._rewind(executor, external, length))

    def evaluate(
        self,
        external: ExternalState,
        tokens: Tokens,
        first: int,
        on_rows: Callable[[int, Logits], None] | None,
    ) -> Logits:
        """Decode `tokens` from `first` on. Returns the last one's logits."""

        def decode(executor: Executor) -> Logits:
            engine = executor.engine
            if not self._rewind(executor, external, first):
                raise StateError(f"this model can't take its state back to token {first}")
            for start in range(first, len(tokens), engine.n_batch):
                batch = tokens[start : start + engine.n_batch]
                rows = len(batch) if on_rows else 1
                (logits,) = engine.decode([Run(0, start, batch, rows, stays_in_pool=True)])
                if on_rows is not None:
                    on_rows(start, logits)
            return np.array(logits[-1])

        return self._manager.change(decode)

    def _rewind(self, executor: Executor, external: ExternalState, length: int) -> bool:
        self._bring_in(executor, external)
        engine = executor.engine
        reach = _Reach(engine.lowest(0), engine.end(0))
        if length >= reach.length:
            return True  # image positions may run ahead of the highest cell's
        return (length == 0 or executor.memory.resumes(reach, length)) and engine.seq_rm(0, length)

    def _bring_in(self, executor: Executor, external: ExternalState) -> None:
        manager = self._manager
        if manager.external is None or manager.external() is not external:
            self._empty(executor)
            manager.external = weakref.ref(external)
        if external.saved is not None:
            executor.engine.load_sequence(0, external.saved)
            external.saved = None

    def _empty(self, executor: Executor) -> None:
        self._manager.reclaim_engine()
        executor.isolate(None)
