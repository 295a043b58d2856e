"""Sharing the context with other code, once `llm.ctx` has been taken."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import TypeVar

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.engine.proof import take_signature

log = logging.getLogger("llamaprefix")
T = TypeVar("T")


def share_context(manager: KVCacheManager) -> None:
    """The drop-in calls this, from any thread, as it gives other code the context."""

    def start_guarding() -> None:
        manager.guard = manager.guard or ContextGuard(weakref.proxy(manager))

    manager.read(start_guarding)


class ContextGuard:
    """Checks, before the manager relies on the context, what other code has done to it.

    A pointer can be kept and used at any time, so the guard stays for the life of the model. If
    cells may have changed, the engine is *disowned*: our records of it go, its cells stay as the
    other code left them, and the next request clears it and restores from RAM. If the weights have
    changed, as by an adapter, memory is emptied, and the disk is not used until they are back.

    Only the manager calls it, under its lock.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._watch = manager.engine.watch()
        self._usage = self._watch.usage()  # as our last operation left it
        self._signature = manager.engine.signature  # of the weights that made what memory holds
        self._weight_changes = 0  # that had been counted when those were last checked

    @property
    def suspects_weights(self) -> bool:
        return self._watch.weight_changes != self._weight_changes

    def run(self, operation: Callable[[], T]) -> T:
        """Run an operation that may use the context."""
        if self._watch.usage().shows_use_since(self._usage):
            self._manager.disown_engine()
        try:
            return operation()
        finally:
            self._usage = self._watch.usage()

    def check_weights(self, executor: Executor) -> None:
        """Decode one token. Only if its logits have moved, or an adapter was set, look closer."""
        manager, engine, known = self._manager, executor.engine, self._signature
        manager.reclaim_engine()
        logits = None if self.suspects_weights else engine.probe(known.token)
        if logits is not None and known.has_logits(logits):
            return
        executor.isolate(None)
        executor.unsure.add(0)
        signature = take_signature(engine, executor.state.pool)
        executor.unsure.remove(0)
        if not signature.matches(known):
            manager.note_new_weights()
        self._signature, self._weight_changes = signature, self._watch.weight_changes
        if (writer := manager.writer) is not None:
            had_them = writer.has_loaded_adapters
            writer.has_loaded_adapters = signature.matches(engine.signature)
            if had_them and not writer.has_loaded_adapters:
                log.warning("an adapter was changed; the directory is not used until it is back")
