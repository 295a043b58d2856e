"""Making sure that the cache is sound, and that its state is of the weights now in effect.

Two things change those: writing over the model's file, and setting an adapter through `llm.ctx`.
"""

from __future__ import annotations

import logging

from llamaprefix.cache.audit import audit_engine, audit_records, require
from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager

log = logging.getLogger("llamaprefix")


def verify_weights(manager: KVCacheManager) -> None:
    """Call it before a prompt, from any thread."""
    verify_files(manager)
    if manager.guard is not None:
        manager.change(manager.guard.check_weights)


def verify_files(manager: KVCacheManager) -> None:
    """The part of `verify_weights` that leaves other code's cells alone."""
    weights, writer = manager.weights, manager.writer
    if weights is None or not weights.have_changed():
        return

    def start_again(executor: Executor) -> None:
        if weights.have_changed():  # else another thread has just been here
            if writer is not None:  # first, since the change is all that holds its queue back
                writer.withdraw(lambda namespace: True)
            weights.note_change()
            manager.note_new_weights()

    manager.change(start_again, trusts_engine=False)
    if writer is not None and not weights.rehash():
        log.warning("the model's file has changed, so the directory is not used")


def verify_adapters(manager: KVCacheManager) -> None:
    """Call it as a step begins: an adapter may have been set in the middle of a request."""
    if manager.guard is not None and manager.guard.suspects_weights:
        manager.change_in_step(manager.guard.check_weights)


def verify_records(manager: KVCacheManager) -> None:
    """Raise `ConsistencyError` if the table, the tree, RAM and the engine disagree."""

    def audit() -> None:
        state = manager.state
        audit_records(state, manager.pins.tips())
        budget = manager.executor.ram.budget
        require(state.tree.saved_bytes <= budget, "RAM is within its budget")
        if manager.external is None:
            audit_engine(state, manager.engine)
        else:
            require(not state.branches, "external state has the engine to itself")

    manager.call(audit, in_background=True)  # or a guard would first put things right
