"""A request's dealings with the disk and the projector. They happen in its caller's thread."""

from __future__ import annotations

import logging
import time

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.stored import DamagedPiece
from llamaprefix.errors import StateError
from llamaprefix.scheduler.request import Request

log = logging.getLogger("llamaprefix")


def look_up(manager: KVCacheManager, request: Request) -> None:
    """Find the shared pin that the prompt starts with, and what the disk has beyond memory."""
    if request.handle.graft is None or request.params.prompt is not None:
        request.handle.graft = manager.pins.graft_for(request.handle.namespace, request.tokens)
    if manager.writer is None or request.handle.is_lookahead:
        return
    is_known = request.handle.on_disk is not None or manager.lock.is_held_here()
    if request.params.prompt is not None or not is_known:
        manager.start_writer()
        after = manager.estimate_reuse(request.handle, request.tokens, request.limit)
        _ask_the_index(manager, request, after)


def read(manager: KVCacheManager, request: Request) -> None:
    """Bring the images or pieces that the scheduler wants. If none, it wants a full lookup."""
    if request.unencoded:
        unencoded, request.unencoded = request.unencoded, ()
        for image in unencoded:
            if not request.is_cancelled:
                image.encode()
        return
    assert manager.writer is not None
    if not request.wanted:
        _ask_the_index(manager, request, after=0)
        return
    started, disk, blobs = time.perf_counter(), manager.writer.disk, request.blobs
    request.blobs = {p: blobs[p] if p in blobs else disk.read(p) for p in request.wanted}
    request.read_seconds += time.perf_counter() - started


def discard_damaged(manager: KVCacheManager, request: Request, error: StateError) -> None:
    """After a failed restore, take a piece that was to blame out of the store, and look again.

    A piece that was deleted or evicted between the lookup and the read is only a miss.
    """
    request.wanted, request.blobs, writer = (), {}, manager.writer
    if not (writer and isinstance(error, DamagedPiece)) or writer.disk.discard(error.piece):
        log.warning("%s; decoding it again", error)
    if writer is not None and request.stored is not None:
        _ask_the_index(manager, request, after=0)


def _ask_the_index(manager: KVCacheManager, request: Request, after: int) -> None:
    assert manager.writer is not None
    handle, may_shift = request.handle, request.may_shift and manager.splicer is not None
    request.stored = handle.on_disk = manager.writer.look_up(
        handle.namespace, request.tokens, after, handle.graft or 0, may_shift=may_shift
    )
