"""`Model`: one loaded GGUF file, its cache, and the loop that decodes for all its callers."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from llamaprefix.cache import forgetting
from llamaprefix.cache.drawing import draw
from llamaprefix.cache.expiry import Expiry
from llamaprefix.cache.reporting import Prompt
from llamaprefix.chat.renderer import Formatter, Renderer
from llamaprefix.config import CacheConfig
from llamaprefix.core.branch import Handle
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.context import UncachedEngine
from llamaprefix.engine.projector import Images, Projector
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.vocabulary import Tokenize, Vocabulary
from llamaprefix.errors import ClosedError
from llamaprefix.insight.picture import Picture
from llamaprefix.insight.places import Chat
from llamaprefix.insight.watch import Watch
from llamaprefix.model.lookahead import Lookahead
from llamaprefix.model.scoring import Scorer
from llamaprefix.model.ticket import Sink, Ticket
from llamaprefix.model.tuning import Chosen
from llamaprefix.report import Report, Stats
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.reply import Reply
from llamaprefix.scheduler.request import Params, Request
from llamaprefix.store.deletion import owner_of
from llamaprefix.store.ledger import concerns

_PREFETCHERS = 4  # threads that read the disk and encode images for submitted requests


class Observer(Protocol):
    """Hears of every request on the model, for a test's assertions."""

    def on_report(self, report: Report) -> None: ...
    def on_sample(self, tokens: Tokens, logits: Logits, report: Report | None) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a reply is chosen, and where it ends. The engine loop calls all of it."""

    pick: Callable[[Tokens, Logits], int]
    reply: Reply
    forced: Callable[[Tokens], list[int]] | None = None  # what a schema says must come next
    on_sample: Callable[[int, Logits], object] | None = None


class Model:
    """The engine that the server and the drop-in `Llama` share. loading.py makes one.

    It owns the engine loop, through it the cache, and the idle work of lookahead and expiry. It
    knows nothing of HTTP or of stock's attributes. Any thread may call it.

    A client that must not block calls `submit`. One that has a thread to spare takes the same
    `request`, and runs it with `loop.run`. `PrefixCache` looks up, warms, pins and forgets.
    """

    def __init__(
        self,
        loop: EngineLoop,
        vocabulary: Vocabulary,
        config: CacheConfig,
        settings: Chosen,
        free: Callable[[], None],
    ) -> None:
        self.loop = loop
        self.manager = loop.manager
        self.vocabulary = vocabulary
        self.config = config
        self.settings = settings
        self.is_cached = not isinstance(loop.manager.engine, UncachedEngine)
        self.n_ctx = loop.manager.n_ctx
        self.projector: Projector | None = None
        self.scorer = Scorer(loop)
        self.lookahead = Lookahead(loop, config.ttl) if config.lookahead else None
        self.observers: list[Observer] = []
        self._free = free
        self._abort: str | None = None
        self._watch = Watch()
        self._prefetchers = ThreadPoolExecutor(_PREFETCHERS, "llamaprefix-prefetch")
        self._expiry = Expiry(self.manager, config.ttl, self.forget_text) if config.ttl else None
        atexit.register(self._at_exit)

    def request(
        self,
        handle: Handle,
        tokens: Tokens,
        images: Images,
        prompt: Prompt,
        sampling: Sampling,
        chat: Chat,
        **delivery: Any,
    ) -> Request:
        """A request for a reply to `tokens`. `chat` is what they were rendered from, if any.

        `delivery` has those fields of `Params` that say how the caller takes its outputs.
        """
        upkeep.prepare(self.loop)

        def observed(tokens: Tokens, logits: Logits) -> int:
            for observer in () if images else self.observers.copy():
                observer.on_sample(tokens, logits, request.report(chat))
            token = sampling.pick(tokens, logits)
            if sampling.on_sample is not None:
                sampling.on_sample(token, logits)
            return token

        params = Params(
            images=images,
            prompt=prompt,
            sample=observed if self.observers or sampling.on_sample else sampling.pick,
            forced=sampling.forced,
            reply=sampling.reply,
            **delivery,
        )
        request = Request(handle, tokens, len(tokens) - 1 if prompt.reuse else 0, params)
        return request

    def submit(self, request: Request, sink: Sink) -> Ticket:
        """Start a request, and return without waiting for a step. Close the ticket when done."""
        if self._abort:
            raise ClosedError(self._abort)
        self.loop.stays = True
        ticket = Ticket(self.loop, request, sink, self._prefetchers)
        ticket.start()
        return ticket

    @property
    def failure(self) -> str | None:
        """Why it can't decode, if its device has failed. It takes no lock."""
        return self._abort or self.manager.engine.failure

    def note_abort(self, reason: str) -> None:
        """llama.cpp is about to end the process, so the step that is running will never return."""
        self._abort = reason
        self.loop.abandon(ClosedError(reason))

    def announce(self, report: Report) -> None:
        """Call it once for each request, when its prompt has been read."""
        self._watch.note(report)
        for observer in self.observers.copy():
            observer.on_report(report)

    def tokenizer_for(self, handle: Handle) -> Tokenize:
        """It remembers a request's text only while that request may store."""

        def tokenize(text: bytes, add_bos: bool, special: bool) -> list[int]:
            may_remember = handle.store and not self.manager.deletions.overtook(handle)
            namespace = handle.namespace if may_remember else None
            return self.vocabulary.tokenize(text, add_bos, special, namespace)

        return tokenize

    def renderer(self, formatter: Formatter) -> Renderer:
        return Renderer(formatter, self.n_ctx, trims=self.config.overflow == "trim")

    def queue(self) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        return len(self.loop.scheduler.running), len(self.loop.scheduler.waiting)

    def stats(self) -> Stats:
        manager = self.manager
        disk = manager.writer.disk if manager.writer else None
        disk_bytes = disk.size() if disk else 0

        def count() -> Stats:
            state, ram, totals = manager.state, manager.ram, manager.reporter.totals
            history = manager.history
            return Stats(
                hits=totals["hits"],
                misses=totals["misses"],
                evictions=ram.evictions,
                entries=sum(not span.children for span in state.tree.spans()),
                cached_tokens=totals["cached_tokens"],
                decoded_tokens=totals["decoded_tokens"],
                engine_tokens=state.table.used,
                engine_capacity=state.table.capacity,
                memory_bytes=state.tree.saved_bytes + (history.nbytes if history else 0),
                memory_capacity=manager.ram_bytes,
                disk_bytes=disk_bytes,
                disk_capacity=disk.budget if disk else 0,
                draft_tokens=totals["draft_tokens"],
                accepted_tokens=totals["accepted_tokens"],
                lookahead_tokens=totals["lookahead_tokens"],
                shift_tokens=totals["shift_tokens"],
            )

        return manager.read(count)

    def picture(self, name_of: Callable[[str], str | None], *, text: bool, whole: bool) -> Picture:
        """The conversations of each namespace that `name_of` has a name for."""
        return self.manager.read(lambda: draw(self.manager, name_of, text=text, sees_all=whole))

    def clear_namespace(self, namespace: str) -> int:
        """Returns how many tokens went."""
        self.forget_text(namespace.__eq__)
        return forgetting.clear_namespace(self.manager, namespace)

    def clear_tenant(self, tenant: str) -> tuple[int, int]:
        """Returns how many tokens went, and how many scopes on disk have no known owner."""
        self.forget_text(lambda namespace: owner_of(namespace) == tenant)
        return forgetting.clear_tenant(self.manager, tenant)

    def clear_subjects(self, subjects: set[bytes]) -> None:
        """For deletions that were missed, of which only a ledger's hashes are left."""
        self.forget_text(partial(concerns, subjects))
        forgetting.clear_subjects(self.manager, subjects)

    def forget_text(self, is_deleted: Callable[[str], bool] = lambda _: True) -> None:
        """Let go of the text that those namespaces have outside the cache."""
        self.vocabulary.forget(is_deleted)
        self.scorer.forget(is_deleted)
        if self.lookahead is not None:
            self.lookahead.forget(is_deleted)

    def close(self) -> None:
        """Write what is held to disk, and free the model once running calls have stopped."""
        manager, writer = self.manager, self.manager.writer
        if self.lookahead is not None:
            self.lookahead.stop(wait=False)
        if manager.is_closed:
            self.vocabulary.lifetime.close(self._free)
        elif (
            manager.lock.is_held_here()
            or self.loop.is_own_thread()
            or (self._expiry is not None and self._expiry.thread is threading.current_thread())
            or (writer is not None and writer.is_writing_here())
        ):  # a signal handler or a finalizer has interrupted work that closing must wait for
            threading.Thread(target=self.close, daemon=False).start()
        else:
            atexit.unregister(self._at_exit)
            try:
                if not sys.is_finalizing():  # else it was done at exit, and imports now fail
                    self._finish_writing()
            finally:
                self.loop.close()
                self.vocabulary.lifetime.close(self._free)

    def _at_exit(self) -> None:
        """The model stays open, since other exit handlers may still use it."""
        if self.lookahead is not None:
            self.lookahead.stop(wait=True)
        self.loop.retire_thread()
        self._finish_writing()

    def _finish_writing(self) -> None:
        if self._expiry is not None:
            self._expiry.stop()
        if (writer := self.manager.writer) is not None:
            try:
                with contextlib.suppress(ClosedError):
                    upkeep.flush(self.loop)
            finally:
                writer.stop()
