"""Removing prompts from every tier on request."""

from __future__ import annotations

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core import images
from llamaprefix.core.span import Blob, Span
from llamaprefix.core.tokens import Tokens, common_prefix


def forget(manager: KVCacheManager, namespace: str, prefix: Tokens) -> int:
    """Remove all that starts with `prefix`, and its pins. Returns how many tokens went."""

    def from_memory(executor: Executor) -> tuple[int, int]:
        manager.reporter.note_forgetting(namespace)
        ours = (pinned for pinned in manager.pins.all() if pinned.namespace == namespace)
        covered = [each for each in ours if common_prefix(each.tokens, prefix) == len(prefix)]
        manager.pins.drop(executor, covered)
        removed = _forget_held(executor, namespace, prefix)
        if manager.recent_chats is not None:
            manager.recent_chats.purge()
        if manager.history is not None:  # it doesn't know whose text is whose
            manager.history.forget(namespace)
        return removed, executor.tree.match(namespace, prefix).length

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
        disk.clear(namespace)
    return removed


def forget_all(manager: KVCacheManager) -> None:
    def from_memory(executor: Executor) -> None:
        manager.reporter.note_forgetting(None)
        manager.pins.drop(executor, manager.pins.all())
        manager.start_afresh()

    manager.change(from_memory, trusts_engine=False)
    if manager.writer is not None:
        with manager.writer.paused() as disk:
            disk.clear(None)


def _forget_held(executor: Executor, namespace: str, prefix: Tokens) -> int:
    if (root := executor.tree.roots.get(namespace)) is None:
        return 0
    match = executor.tree.match(namespace, prefix)
    # A salted branch may repeat the prefix, or carry traces of it, without matching it.
    tops = [c for span in (root, *match.spans) for c in span.children.values() if c.key < 0]
    if not len(prefix):
        tops = list(root.children.values())
    elif match.length == len(prefix):
        tops.append(_top_of_own_part(match.spans[-1]))
    before = _count_tokens(root)
    for top in tops:
        if not top.removed:
            executor.discard(top)
    return before - _count_tokens(root)


def _top_of_own_part(span: Span) -> Span:
    """The prefix goes too, up to where another path, a pin or a warmed prefix needs it."""
    for parent in list(span.ancestry())[1:]:
        if parent.refs or parent.warmed or sum(key >= 0 for key in parent.children) > 1:
            break
        span = parent
    return span


def _count_tokens(top: Span) -> int:
    return sum(len(span.tokens) for span in top.subtree())
