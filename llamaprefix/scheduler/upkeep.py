"""The cache's work beside its requests: looking, warming, pinning, flushing."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from llamaprefix.cache.disk_writer import DiskWriter, exact_part
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cache.pins import PinnedPrefix
from llamaprefix.cache.reporting import Findings, Prompt
from llamaprefix.cache.verification import verify_files, verify_weights
from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.images import whole
from llamaprefix.core.plan import Demand
from llamaprefix.core.sharing import SHARED, graft_of
from llamaprefix.core.span import Span
from llamaprefix.core.stored import NOTHING_STORED, Stored
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.projector import Images
from llamaprefix.errors import MissingImage, PinError
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.request import Params, Request

log = logging.getLogger("llamaprefix")


def preview(
    manager: KVCacheManager, namespace: str, tokens: Tokens, limit: int, prompt: Prompt
) -> Findings:
    """What a request would reuse. Nothing is moved."""
    graft, writer = manager.pins.graft_for(namespace, tokens), manager.writer
    handle, stored = Handle(namespace, graft=graft), NOTHING_STORED
    if writer and limit:
        after = manager.estimate_reuse(handle, tokens, limit)
        stored = writer.look_up(
            namespace, tokens, after, graft, may_shift=manager.splicer is not None
        )

    def look() -> Findings:
        started = time.perf_counter()
        plan = manager.plan(handle, Demand(tokens, limit, stored=stored), may_shift=True)
        found = manager.reporter.preview(handle, plan, prompt)
        report = replace(found.report, plan_seconds=time.perf_counter() - started)
        return Findings(report, found.evidence)

    return manager.call(look)


def warm_up(handle: Handle, tokens: Tokens, images: Images | None = None, **params: Any) -> Request:
    """A request that may reuse every token, since it needs no logits."""
    asked = Params(images=images or {}, wants_logits=False, **params)
    return Request(handle, tokens, len(tokens), asked)


def warm(loop: EngineLoop, request: Request, pinned: PinnedPrefix | None = None) -> None:
    """Evaluate a `warm_up`, and leave its tokens to `pinned` if that is given."""
    handle = request.handle
    try:
        loop.evaluate(request)
        assert handle.tip is not None
        handle.tip.warmed |= handle.store
        with loop.manager.lock.mutex:
            is_overtaken = loop.manager.deletions.overtook(handle)
            if pinned is not None and not is_overtaken:
                branch = make_resident(loop, warm_up(handle, request.tokens, request.params.images))
                loop.manager.change(partial(pinned.keep, branch=branch))
    finally:
        loop.release(handle)
    if is_overtaken and pinned is not None and pinned.count:  # the deletion was of something else
        warm(loop, warm_up(Handle(handle.namespace), request.tokens, request.params.images), pinned)


def make_resident(loop: EngineLoop, request: Request) -> Branch:
    """A branch with exactly the tokens of a `warm_up`. The caller must hold `lock.mutex`."""
    loop.manager.change(lambda _: None)  # so that the caller's own change finds no tampering
    loop.evaluate(request)
    branch = request.handle.resident()
    assert branch is not None
    return branch


def prepare(loop: EngineLoop) -> None:
    """Before a prompt: make sure that what the cache holds is sound, and has every pin."""
    verify_weights(loop.manager)
    _mend_pins(loop)


def is_due(manager: KVCacheManager) -> bool:
    """Whether `prepare` would take long."""
    return manager.has_lost_pins() or bool(manager.weights and manager.weights.have_changed())


def _mend_pins(loop: EngineLoop) -> None:
    """Decode again the pinned prefixes that a fault, or external state, has pushed out."""
    manager = loop.manager
    if not manager.has_lost_pins():
        return
    for pinned in sorted(manager.change(manager.pins.lost), key=lambda p: p.namespace != SHARED):
        try:
            warm(loop, warm_up(Handle(pinned.namespace), pinned.tokens, pinned.images), pinned)
        except PinError as error:
            log.warning("a pin that was lost is released: %s", error)
            manager.change(partial(manager.pins.drop, prefixes=[pinned]))


def flush(loop: EngineLoop) -> bool:
    """Write every held path that has not been written yet. Returns whether all could be."""
    manager, writer = loop.manager, loop.manager.writer
    if writer is None:
        return manager.call(lambda: True)
    verify_files(manager)
    for _ in range(2):  # the first pass may find the store damaged, and start it again
        manager.call(lambda: None)  # copies what finished requests have left
        writer.write()
        if writer.is_locked_out or not (writer.is_usable and writer.disk.notice_loss()):
            return False
        generation, is_whole = writer.disk.generation, True
        for tip in manager.change(writer.unwritten):
            is_whole &= _write(loop, writer, tip)
            if writer.is_locked_out:
                return False
        if is_whole and writer.is_usable and generation == writer.disk.generation:
            return True
    return False


def _write(loop: EngineLoop, writer: DiskWriter, tip: Span) -> bool:
    """Write one path, however many queues it fills."""
    while (tokens := loop.manager.call(lambda: _tokens_to(tip))) is not None:
        stored = writer.look_up(tip.namespace, tokens, graft=graft_of(tip))
        try:
            is_done = _copy(loop, writer, tip, stored)
        except (PinError, MissingImage):
            return False
        if not writer.write():
            return False
        if is_done:
            break
    return True


def _copy(loop: EngineLoop, writer: DiskWriter, tip: Span, stored: Stored) -> bool:
    manager = loop.manager
    with manager.lock.mutex, contextlib.ExitStack() as stack:
        if (held := manager.change(lambda _: exact_part(tip))) is None:
            return True
        if held.seqs:
            return manager.change(lambda executor: writer.copy(executor, held, stored))
        handle = Handle(held.namespace, graft=graft_of(held))
        stack.callback(loop.release, handle)
        tokens = held.path_tokens()
        if not (length := whole(tokens, len(tokens))):  # eviction may have left half an image
            return True
        branch = make_resident(loop, warm_up(handle, tokens[:length]))
        return manager.change(partial(writer.copy, tip=branch.tip, stored=stored))


def _tokens_to(tip: Span) -> Tokens | None:
    return held.path_tokens() if (held := exact_part(tip)) else None
