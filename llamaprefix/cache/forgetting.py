"""Removing prompts from every tier on request."""

from __future__ import annotations

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core import images
from llamaprefix.core.span import Blob, Span
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix
from llamaprefix.store import deletion


def forget(manager: KVCacheManager, namespace: str, prefix: Tokens) -> int:
    """Remove all that starts with `prefix`, and its pins. Returns how many tokens went."""

    def from_memory(executor: Executor) -> tuple[int, int]:
        removed = _from_memory(manager, namespace, prefix)
        graft = manager.pins.graft_for(namespace, prefix)
        return removed, executor.tree.match(namespace, prefix, (), graft).length

    def shorten(blob: Blob, start: int, end: int) -> Blob:
        def in_the_engine(executor: Executor) -> Blob:
            manager.reclaim_engine()
            executor.isolate(None)
            return executor.shorten(blob, *(images.position(prefix, at) for at in (start, end)))

        return manager.change(in_the_engine)

    removed, keep = manager.change(from_memory)
    if manager.writer is None:
        return removed
    with manager.writer.paused() as disk:
        if len(prefix):
            return max(removed, disk.forget(namespace, prefix, keep, shorten))
        return max(removed, deletion.clear_namespace(disk.directory, namespace))


def forget_tenant(manager: KVCacheManager, tenant: str) -> tuple[int, int]:
    """Remove all its namespaces. Returns what `deletion.clear_tenant` does."""

    def from_memory(executor: Executor) -> int:
        known = {*executor.tree.tops(), *(pinned.namespace for pinned in manager.pins.all())}
        known.update(manager.history.namespaces() if manager.history else ())
        own = {each for each in known if deletion.owner_of(each) == tenant}
        return sum(_from_memory(manager, each, NO_TOKENS) for each in {*own, f"{tenant}/"})

    removed = manager.change(from_memory)
    if manager.writer is None:
        return removed, 0
    with manager.writer.paused() as disk:
        stored, unknown = deletion.clear_tenant(disk.directory, tenant)
    return max(removed, stored), unknown


def forget_all(manager: KVCacheManager) -> None:
    def from_memory(executor: Executor) -> None:
        manager.reporter.note_forgetting(None)
        manager.pins.drop(executor, manager.pins.all())
        manager.start_afresh()

    manager.change(from_memory, trusts_engine=False)
    if manager.writer is not None:
        with manager.writer.paused() as disk:
            disk.clear()


def _from_memory(manager: KVCacheManager, namespace: str, prefix: Tokens) -> int:
    executor = manager.executor
    manager.reporter.note_forgetting(namespace)
    ours = (pinned for pinned in manager.pins.all() if pinned.namespace == namespace)
    manager.pins.drop(executor, [pinned for pinned in ours if _starts_with(pinned.tokens, prefix)])

    before = _count_tokens(executor, namespace)
    for top in _doomed(executor, namespace, prefix):
        if not top.removed:
            executor.discard(top)
    if manager.recent_chats is not None:
        manager.recent_chats.purge()
    if manager.history is not None:  # it doesn't know whose text is whose
        manager.history.forget(namespace)
    return before - _count_tokens(executor, namespace)


def _doomed(executor: Executor, namespace: str, prefix: Tokens) -> list[Span]:
    """A salted branch may repeat the prefix, or carry traces of it, without matching it."""
    tops = executor.tree.tops().get(namespace, [])
    doomed = [
        top
        for top in tops
        if top.key < 0 or (top.start >= len(prefix) and _starts_with(top.path_tokens(), prefix))
    ]
    for graft in {top.start for top in tops if top.start < len(prefix)}:
        match = executor.tree.match(namespace, prefix, (), graft)
        own = [span for span in match.spans if span.namespace == namespace]
        children = (child for span in own for child in span.children.values())
        doomed += (child for child in children if child.key < 0 and child.namespace == namespace)
        if own and match.length == len(prefix):
            doomed.append(_top_of_own_part(own))
    return doomed


def _top_of_own_part(path: list[Span]) -> Span:
    """The prefix goes too, up to where another path, a pin or a warmed prefix needs it."""
    *above, top = path
    for parent in reversed(above):
        if parent.refs or parent.warmed or sum(key >= 0 for key in parent.children) > 1:
            break
        top = parent
    return top


def _starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return common_prefix(tokens, prefix) == len(prefix)


def _count_tokens(executor: Executor, namespace: str) -> int:
    tops = executor.tree.tops().get(namespace, ())
    return sum(len(span.tokens) for top in tops for span in top.subtree())
