"""Finishing the disk tier's work: on request, on `close()` and when the interpreter exits."""

from __future__ import annotations

import contextlib
from functools import partial

from llamaprefix.core.branch import Cursor
from llamaprefix.core.span import Span
from llamaprefix.errors import ClosedError, PinError
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.persister import exact_part
from llamaprefix.runtime.scheduler import Scheduler


def flush(scheduler: Scheduler) -> bool:
    """Write every held path that has not been written yet. Returns whether all could be."""
    guard = scheduler.guard
    with guard.lock:
        for _ in range(2):  # the first pass may find the store damaged, and start it again
            tips = guard.run(partial(_unwritten, guard), reclaim=False)
            for tip in tips:
                _write(scheduler, tip)
        return not (tips and guard.run(partial(_unwritten, guard), reclaim=False))


def _unwritten(guard: Guard, executor: Executor) -> list[Span]:
    """Those in the engine come first, since bringing the others in may push them out."""
    if (persister := guard.persister) is None:
        return []
    guard.notice_tampering()
    persister.write()
    persister.disk.notice_loss()
    persister.waiting.clear()
    tips = {exact_part(span) for span in executor.tree.spans() if not span.children}
    unwritten = (tip for tip in tips if tip and tip.written != persister.disk.generation)
    return sorted(unwritten, key=lambda tip: (not tip.seqs, tip.used))


def _write(scheduler: Scheduler, tip: Span) -> None:
    guard, persister = scheduler.guard, scheduler.guard.persister
    assert persister is not None
    if tip.seqs:
        guard.run(lambda executor: persister.copy_now(executor, tip), reclaim=False)
    elif not tip.removed:
        cursor = Cursor(tip.namespace)
        with contextlib.suppress(PinError):
            scheduler.with_branch(
                cursor, tip.path_tokens(), lambda ex, branch: persister.copy_now(ex, branch.tip)
            )
        cursor.finished = True


def finish_writing(scheduler: Scheduler) -> None:
    """Flush for the last time, and let the writer end."""
    guard = scheduler.guard
    if (persister := guard.persister) is not None:
        try:
            with contextlib.suppress(ClosedError):
                flush(scheduler)
        finally:
            guard.persister = None
            persister.stop()
