"""Removing prompts from every tier on request."""

from __future__ import annotations

from llamaprefix.core.span import Blob, Span
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.store.disk import DiskTier


def forget(guard: Guard, namespace: str, prefix: Tokens) -> int:
    """Remove all that starts with `prefix`, and its pins. Returns how many tokens went."""

    def work(executor: Executor) -> int:
        guard.notice_tampering()
        guard.pins.release(
            executor,
            lambda h: h.namespace == namespace and common_prefix(h.tokens, prefix) == len(prefix),
        )
        removed = _forget_held(executor, namespace, prefix)
        if guard.chats is not None:
            guard.chats.purge()
        if (disk := _settled_disk(guard)) is None:
            return removed

        def shorten(blob: Blob, start: int, end: int) -> Blob:
            guard.reclaim()
            executor.isolate(None)
            return executor.shorten(blob, start, end)

        if not len(prefix):
            disk.clear(namespace)
            return removed
        keep = executor.tree.match(namespace, prefix).length
        return max(removed, disk.forget(namespace, prefix, keep, shorten))

    return guard.run(work, reclaim=False)


def forget_all(guard: Guard) -> None:
    def work(executor: Executor) -> None:
        guard.pins.release(executor, lambda hold: True)
        guard.start_afresh()
        if (disk := _settled_disk(guard)) is not None:
            disk.clear(None)

    guard.run(work, reclaim=False)


def _settled_disk(guard: Guard) -> DiskTier | None:
    """The disk tier, with no write still on its way that could undo a deletion."""
    if guard.persister is not None:
        guard.persister.write()
    return guard.executor.disk


def _forget_held(executor: Executor, namespace: str, prefix: Tokens) -> int:
    if (root := executor.tree.roots.get(namespace)) is None:
        return 0
    match = executor.tree.match(namespace, prefix)
    # An aside may repeat the prefix, or carry traces of it, without matching it.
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
