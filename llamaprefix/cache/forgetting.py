"""Removing prompts from every tier on request.

Memory goes first, and with it the right of running requests to store. Then the disk's queue is
written out, so that nothing on its way there can undo the deletion, and the disk follows.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import DISOWNED, KVCacheManager
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Span
from llamaprefix.core.targets import Overlap, Target
from llamaprefix.core.tokens import Tokens
from llamaprefix.store import deletion
from llamaprefix.store.ledger import NAMESPACE, TENANT, concerns


def forget(manager: KVCacheManager, namespace: str, target: Target) -> int:
    """Remove the target's paths and pins. Returns how many tokens went."""

    def ends() -> dict[Span, list[Tokens]]:
        spans = _spans_of(manager.executor, {namespace})
        leaves = (span for span in spans if not _continuations(span))
        return {leaf: [span.tokens for span in leaf.path()] for leaf in leaves}

    def held(path: Tokens, graft: int) -> int:
        return manager.read(lambda: manager.state.tree.match(namespace, path, (), graft).length)

    def from_memory(executor: Executor) -> int:
        manager.deletions.note_namespace(namespace)
        return _from_memory(manager, {namespace}, target, known)

    # Reading every path takes time, so it is done without the lock.
    known = {leaf: target(np.concatenate(parts)) for leaf, parts in manager.read(ends).items()}
    removed = manager.change(from_memory)
    if manager.writer is None:
        return removed
    shared = [each.tokens for each in manager.read(manager.pins.all) if each.namespace == SHARED]
    with manager.writer.paused(lambda each: each == namespace) as disk:
        return max(removed, disk.forget(namespace, target, held, shared))


def clear_namespace(manager: KVCacheManager, namespace: str) -> int:
    """Returns how many tokens went."""

    def from_memory(executor: Executor) -> int:
        manager.deletions.note_namespace(namespace)
        return _from_memory(manager, {namespace}, _everything, {})

    removed = manager.change(from_memory)
    if manager.writer is None:
        return removed
    with manager.writer.paused(lambda each: each == namespace) as disk:
        return max(removed, deletion.clear_namespace(disk.directory, namespace))


def clear_tenant(manager: KVCacheManager, tenant: str) -> tuple[int, int]:
    """Remove all its namespaces. Returns what `deletion.clear_tenant` does."""

    def is_its(namespace: str) -> bool:
        return deletion.owner_of(namespace) == tenant

    def from_memory(executor: Executor) -> int:
        manager.deletions.note_tenant(tenant)
        namespaces = {*filter(is_its, _namespaces(manager)), f"{tenant}/"}
        return _from_memory(manager, namespaces, _everything, {})

    removed = manager.change(from_memory)
    if manager.writer is None:
        return removed, 0
    with manager.writer.paused(is_its) as disk:
        stored, unknown = deletion.clear_tenant(disk.directory, tenant)
    return max(removed, stored), unknown


def clear_subjects(manager: KVCacheManager, subjects: set[bytes]) -> None:
    """Remove the namespaces and tenants that a ledger names by their hashes."""
    is_named = partial(concerns, subjects)

    def from_memory(executor: Executor) -> None:
        manager.deletions.note_all()
        _from_memory(manager, set(filter(is_named, _namespaces(manager))), _everything, {})

    manager.change(from_memory)
    if manager.writer is not None:
        with manager.writer.paused(is_named) as disk:
            deletion.clear_by_name(
                disk.directory,
                lambda name, owner: NAMESPACE + name in subjects or TENANT + owner in subjects,
            )


def clear_all(manager: KVCacheManager) -> None:
    def from_memory(executor: Executor) -> None:
        manager.deletions.note_all()
        manager.reporter.note_forgetting(None)
        manager.pins.drop(executor, manager.pins.all())
        if manager.external is DISOWNED:
            manager.reclaim_engine()
        manager.start_afresh()

    manager.change(from_memory, trusts_engine=False)
    if manager.writer is not None:
        with manager.writer.paused() as disk:
            disk.clear()


def _namespaces(manager: KVCacheManager) -> set[str]:
    """All that have anything in memory."""
    drafted_from = manager.history.namespaces() if manager.history else ()
    pinned = (each.namespace for each in manager.pins.all())
    return {*manager.executor.tree.tops(), *pinned, *drafted_from}


def _everything(path: Tokens) -> Overlap:
    return Overlap.WHOLE


def _from_memory(
    manager: KVCacheManager, namespaces: set[str], target: Target, known: dict[Span, Overlap]
) -> int:
    """`known` has what the target says of some paths, by their last spans."""
    executor = manager.executor
    for namespace in namespaces:
        manager.reporter.note_forgetting(namespace)
        if manager.history is not None:  # it doesn't know which chat a text is of
            manager.history.forget(namespace)
    pins = (each for each in manager.pins.all() if each.namespace in namespaces)
    manager.pins.drop(executor, [each for each in pins if target(each.tokens) is Overlap.WHOLE])

    spans = _spans_of(executor, namespaces)
    before = sum(len(span.tokens) for span in spans)
    leaving: set[Span] = set()
    for span in reversed(spans):  # children first
        if _goes(span, leaving, target, known):
            leaving.add(span)
    for top in [span for span in spans if span in leaving and span.parent not in leaving]:
        if not top.removed:
            executor.discard(top)
    executor.trim_blocks(_spans_of(executor, namespaces))
    return before - sum(len(span.tokens) for span in _spans_of(executor, namespaces))


def _goes(span: Span, leaving: set[Span], target: Target, known: dict[Span, Overlap]) -> bool:
    """A path goes back to where another conversation, a pin or a warmed prompt needs it."""
    if span.approximate:  # it may carry traces of any text that it once followed
        return True
    continuations = _continuations(span)
    if not leaving.issuperset(continuations):
        return False
    bears_grafts = any(child.namespace != span.namespace for child in span.children.values())
    is_needed = bool(span.refs or span.warmed or bears_grafts)
    if continuations and not is_needed:
        return True
    overlap = known[span] if span in known else target(span.path_tokens())
    return overlap >= (Overlap.WHOLE if is_needed else Overlap.START)


def _continuations(span: Span) -> list[Span]:
    """Its children, but for salted branches and the grafts of other namespaces."""
    children = span.children.values()
    return [child for child in children if child.key >= 0 and child.namespace == span.namespace]


def _spans_of(executor: Executor, namespaces: set[str]) -> list[Span]:
    """Parents first."""
    tops = executor.tree.tops()
    below = (span for each in namespaces for top in tops.get(each, ()) for span in top.subtree())
    return [span for span in below if span.namespace in namespaces]
