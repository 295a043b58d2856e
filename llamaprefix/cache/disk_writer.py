"""Getting finished requests onto disk, off their path and in bounded memory."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from llamaprefix import forking
from llamaprefix.cache.executor import Executor
from llamaprefix.core import images
from llamaprefix.core.branch import Handle
from llamaprefix.core.sharing import graft_of
from llamaprefix.core.span import BLOCK_TOKENS, Span
from llamaprefix.core.splicing import LEAST_GAIN
from llamaprefix.core.stored import NOTHING_STORED, Stored
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.errors import ClosedError, LlamaPrefixError, StateError, StoreError
from llamaprefix.store.addresses import page_start
from llamaprefix.store.directory import StoreBusy
from llamaprefix.store.disk import DiskTier, PendingWrite
from llamaprefix.store.weights import WeightFiles

log = logging.getLogger("llamaprefix")

QUEUE_BYTES = 256 * 1024**2
_ARRIVAL_SECONDS = 0.5  # how long a lookup waits for state of its own that is being written
_RETRY_SECONDS = 1.0
_RECENT_WRITES = 64


class DiskWriter:
    """Owns the queue of state on its way to disk, and the thread that writes it.

    The work is split so that the disk never holds up a step. Methods that take an `Executor` run
    inside an operation of the manager; they copy state out of the engine, and never touch the
    disk. What the disk already has, they learn from the lookup that the request made beforehand.
    The other methods use the disk, and run outside the manager's lock.
    """

    def __init__(self, disk: DiskTier, weights: WeightFiles) -> None:
        self.disk = disk
        self.has_loaded_adapters = True  # and no others, as of the guard's last check
        self._weights = weights
        self.thread: threading.Thread | None = None
        self.waiting: deque[tuple[Span, Stored]] = deque()  # ends of paths not yet copied
        self.is_locked_out = False  # by another process, as of the last write
        self._writing = forking.fork_safe_lock(forking.Order.DISK_WRITE)
        self._starting = forking.fork_safe_lock()
        self._pending: deque[PendingWrite] = deque()
        self._recent: deque[tuple[int, tuple[str, int], Tokens]] = deque(maxlen=_RECENT_WRITES)
        self._n_queued = self._n_done = 0  # writes, ever
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._drained = threading.Event()
        self._accepted = True
        self._is_stopped = False
        forking.reset_after_fork(self)

    @property
    def is_usable(self) -> bool:
        """Whether the weights in effect are those that the disk's key names."""
        return self.has_loaded_adapters and self._weights.are_as_hashed

    def start(self, collect: Callable[[], object]) -> None:
        """Run the thread, unless it is running. `collect` calls that method through the manager."""
        with self._starting:
            if not (self._is_stopped or (self.thread and self.thread.is_alive())):
                self.thread = threading.Thread(
                    None, self._work, "llamaprefix-disk", [collect], daemon=True
                )
                self.thread.start()

    def stop(self) -> None:
        """End the thread for good. Left to the interpreter, it could freeze holding a lock."""
        self._is_stopped = True
        self.wake()
        if self.thread is not None and self.thread.is_alive():
            self.thread.join()

    def is_writing_here(self) -> bool:
        """Whether the caller has interrupted a write, as a signal handler or a finalizer can."""
        is_held: bool = self._writing._is_owned()  # type: ignore[attr-defined]
        return is_held or threading.current_thread() is self.thread

    def after_fork(self) -> None:
        self.thread, self._wakeups, self._drained = None, queue.SimpleQueue(), threading.Event()

    def wake(self) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._wakeups.put(None)

    def look_up(
        self,
        namespace: str,
        tokens: Tokens,
        after: int = 0,
        graft: int = 0,
        *,
        may_shift: bool = False,
    ) -> Stored:
        """What the disk has of `tokens`. Queued state that gets past `after` may first arrive."""
        if not self.is_usable:
            return NOTHING_STORED
        if (
            not self.is_locked_out
            and self._copied((namespace, graft), tokens, self._n_done) > after
        ):
            self._drained.wait(_ARRIVAL_SECONDS)
        n_done = self._n_done
        stored = replace(self.disk.find(namespace, tokens, after, graft), as_of=n_done)
        start = max(after, stored.length)
        if may_shift and len(tokens) - start > LEAST_GAIN:
            return replace(stored, similar=self.disk.similar(namespace, tokens, start, graft))
        return stored

    def write(self) -> bool:
        """Write the queue, in the calling thread. Returns False if the disk refused the last."""
        with self._writing:
            while self._pending:
                pending = self._pending[0]
                if self._weights.have_changed() or pending.is_withdrawn:
                    self._pending.popleft()
                    self._n_done += 1
                    continue
                self._accepted = self._write(pending)
                if self.is_locked_out:
                    return False
                if not self._accepted:
                    self._recent.clear()
                for span in pending.tip.ancestry() if self._accepted and pending.tip else ():
                    if span.namespace == pending.namespace:
                        span.written = self.disk.generation
                self._pending.popleft()
                self._n_done += 1
            self._drained.set()
            return self._accepted

    @contextlib.contextmanager
    def paused(self, is_deleted: Callable[[str], bool] = lambda _: True) -> Iterator[DiskTier]:
        """The disk tier, with no write of those namespaces still on its way to undo a deletion."""
        with self._writing:
            self.write()
            self.withdraw(is_deleted)  # another process may have kept some from being written
            yield self.disk

    def withdraw(self, is_void: Callable[[str], bool]) -> None:
        """Never write what is queued for those namespaces."""
        for pending in list(self._pending):
            pending.is_withdrawn |= is_void(pending.namespace)
        self._recent.clear()

    @contextlib.contextmanager
    def alone(self) -> Iterator[DiskTier]:
        """The disk tier, between two writes and with no fork meanwhile."""
        with self._writing:
            yield self.disk

    def add(self, executor: Executor, handle: Handle) -> None:
        """Send what a finished request has decoded on its way."""
        if handle.tip and handle.tip.namespace == handle.namespace and handle.on_disk:
            self.waiting.append((handle.tip, handle.on_disk))
            self.collect(executor)

    def collect(self, executor: Executor) -> None:
        """Copy the waiting paths that are in the engine, as far as the queue has room."""
        for entry in list(self.waiting):
            tip = exact_part(entry[0])
            if tip is None or not tip.seqs:  # if it is in RAM, a flush will find it there
                self.waiting.remove(entry)
            elif self._room() > 0 and (self.copy(executor, tip, entry[1]) or not self._accepted):
                self.waiting.remove(entry)  # while the disk refuses, a path gets one try

    def copy_tip(self, executor: Executor, handle: Handle) -> None:
        """Copy a branch now, while its window or recurrent state is at a point worth keeping."""
        tip = handle.tip
        is_its_own = tip and tip.namespace == handle.namespace and exact_part(tip) is tip
        if tip and is_its_own and handle.on_disk and self._room() > 0:
            self.copy(executor, tip, handle.on_disk)

    def copy(self, executor: Executor, tip: Span, stored: Stored) -> bool:
        """Queue what the disk lacks of a resident path. Returns False if some had to wait."""
        if not self.is_usable:
            return True
        engine, branch = executor.engine, executor.state.branches[min(tip.seqs)]
        tokens, graft = tip.path_tokens(), graft_of(tip)
        if stored.scope != (scope := (tip.namespace, graft)):
            stored = Stored(as_of=stored.as_of)
        on_disk = common_prefix(stored.tokens, tokens)
        start = max(graft, on_disk, self._copied(scope, tokens, stored.as_of))
        room = self._room()
        pending = PendingWrite(tip.namespace, tokens, after=min(start, stored.after), graft=graft)
        have = {piece.end for piece in stored.checkpoints if piece.end <= on_disk}
        edges = [*images.edges(tokens), tip.end]
        try:
            while start < tip.end and (pending.nbytes < room or not pending.blobs):
                page_end = graft + page_start(start - graft) + BLOCK_TOKENS
                end = min(page_end, *(at for at in edges if at > start))
                blob = executor.copy_block(branch, start, end, lambda size: True)
                assert blob is not None
                pending.blobs[start, end], start = blob, end
            for span in tip.ancestry():
                is_missing = (
                    max(pending.after, graft + 1) <= span.end <= start and span.end not in have
                )
                if is_missing and (blob := executor.checkpoint_at(span)) is not None:
                    pending.blobs[span.end, span.end] = blob
        except StateError as error:
            log.warning("%s; it is not saved to disk", error)
            engine.reset_scratch()
            return True
        pending.blobs = dict(sorted(pending.blobs.items()))
        pending.tokens, pending.tip = tokens[:start], tip if start == tip.end else None
        self._drained.clear()
        self._n_queued += 1
        self._recent.append((self._n_queued, scope, pending.tokens))
        self._pending.append(pending)
        self.wake()
        return start == tip.end

    def unwritten(self, executor: Executor) -> list[Span]:
        """The ends of the paths to flush: first those in the engine, which others may push out."""
        self.waiting.clear()
        tips = {
            exact_part(span)
            for span in executor.tree.spans()
            if not any(child.namespace == span.namespace for child in span.children.values())
        }
        unwritten = (tip for tip in tips if tip and tip.written != self.disk.generation)
        return sorted(unwritten, key=lambda tip: (not tip.seqs, tip.used))

    def _work(self, collect: Callable[[], object]) -> None:
        while not self._is_stopped:
            self.write()
            try:
                collect()  # each copy wakes this thread again
            except ClosedError:
                return
            except LlamaPrefixError as error:
                log.warning("state was not copied for the disk: %s", error)
            with contextlib.suppress(queue.Empty):
                while self.is_locked_out and not self._is_stopped and not self._wakeups.empty():
                    self._wakeups.get()  # so that the pause below lets a flush or a fork in
                if not self._is_stopped:
                    self._wakeups.get(timeout=_RETRY_SECONDS if self.is_locked_out else None)

    def _write(self, pending: PendingWrite) -> bool:
        for is_last_try in (False, True):  # a damaged index is made anew after one failure
            try:
                self.is_locked_out = False
                return self.disk.write(pending)
            except StoreError as error:
                self.is_locked_out = isinstance(error, StoreBusy)
                if is_last_try or self.is_locked_out:
                    if self._accepted:
                        log.warning("state is not being saved to disk: %s", error)
                    break
        return False

    def _room(self) -> int:
        return QUEUE_BYTES - sum(pending.nbytes for pending in list(self._pending))

    def _copied(self, scope: tuple[str, int], tokens: Tokens, as_of: int) -> int:
        """How much of `tokens` is in the writes that a lookup made `as_of` could not yet see."""
        unseen = (t for n, where, t in list(self._recent) if n > as_of and where == scope)
        return max((common_prefix(each, tokens) for each in unseen), default=0)


def exact_part(span: Span) -> Span | None:
    """The end of what is still held of the path to `span`, and may be served to anyone."""
    return next((s for s in span.ancestry() if not (s.removed or s.private or s.approximate)), None)
