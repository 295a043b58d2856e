"""Getting finished requests onto disk, off their path and in bounded memory.

State is copied out of the engine under the lock, and a background thread writes the copies.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable

from llamaprefix.core.branch import Branch
from llamaprefix.core.plan import Stored
from llamaprefix.core.span import BLOCK_TOKENS, Blob, Span
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.errors import ClosedError, LlamaPrefixError, StateError, StoreError
from llamaprefix.runtime.executor import Executor
from llamaprefix.store.addresses import page_start
from llamaprefix.store.disk import DiskTier, Parcel

log = logging.getLogger("llamaprefix")

QUEUE_BYTES = 256 * 1024**2
_PATIENCE = 0.5  # seconds


class Persister:
    def __init__(self, disk: DiskTier) -> None:
        self.disk = disk
        self.thread: threading.Thread | None = None
        self.waiting: deque[Span] = deque()  # ends of paths not yet copied
        self._parcels: deque[Parcel] = deque()
        self.writing = threading.RLock()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._drained = threading.Event()
        self._accepted = True

    def start(self, lock: threading.RLock, tick: Callable[[], object]) -> None:
        """Run the thread, unless it is running. `tick` copies what is waiting, under `lock`."""
        with lock:
            if self.thread is None:
                self.thread = threading.Thread(
                    None, self._work, "llamaprefix-disk", [lock, tick], daemon=True
                )
                self.thread.start()

    def after_fork(self) -> None:
        """In the child, which has no writer yet."""
        self.thread, self._bell, self._drained = None, queue.SimpleQueue(), threading.Event()

    def wake(self) -> None:
        """Takes no lock, since the garbage collector may call it."""
        self._bell.put(True)

    def stop(self) -> None:
        self._bell.put(False)

    def find(self, namespace: str, tokens: Tokens, held: int) -> Stored:
        """What the disk has of `tokens`. Queued state that beats `held` gets a moment to arrive."""
        if self._queued(namespace, tokens) > held:
            self.wake()
            self._drained.wait(_PATIENCE)
        return self.disk.find(namespace, tokens)

    def collect(self, executor: Executor) -> None:
        """Copy the waiting paths that are in the engine, as far as the queue has room."""
        for span in list(self.waiting):
            tip = exact_part(span)
            if tip is None or not tip.seqs:  # if it is in RAM, a flush will find it there
                self.waiting.remove(span)
            elif not self._is_full() and (self._copy(executor, tip) or not self._accepted):
                self.waiting.remove(span)  # while the disk refuses, a path gets one try

    def collect_tip(self, executor: Executor, branch: Branch) -> None:
        """Copy a branch now, while its window or recurrent state is at a point worth keeping."""
        if exact_part(branch.tip) is branch.tip and not self._is_full():
            self._copy(executor, branch.tip)

    def write(self) -> bool:
        """Write all copies, in the calling thread. Returns False if the disk refused the last."""
        with self.writing:
            while self._parcels:
                parcel = self._parcels[0]
                self._accepted = self._write(parcel)
                for span in parcel.tip.ancestry() if self._accepted and parcel.tip else ():
                    span.written = self.disk.generation
                self._parcels.popleft()
            self._drained.set()
            return self._accepted

    def copy_now(self, executor: Executor, tip: Span) -> None:
        """Write a resident path in the calling thread, however many queues it fills."""
        done = False
        while not done:
            done = self._copy(executor, tip)
            done |= not self.write()

    def _work(self, lock: threading.RLock, tick: Callable[[], object]) -> None:
        while self._bell.get():
            self.write()
            while not lock.acquire(timeout=0.02):  # its holder may be waiting for a write
                self.write()
            try:
                tick()  # each copy rings the bell again
            except ClosedError:
                return
            except LlamaPrefixError as error:
                log.warning("state was not copied for the disk: %s", error)
            finally:
                lock.release()

    def _write(self, parcel: Parcel) -> bool:
        try:
            with contextlib.suppress(StoreError):  # a damaged index is made anew after one failure
                return self.disk.write(parcel)
            return self.disk.write(parcel)
        except StoreError as error:
            if self._accepted:
                log.warning("state is not being saved to disk: %s", error)
            return False

    def _is_full(self) -> bool:
        return self._room() <= 0

    def _room(self) -> int:
        return QUEUE_BYTES - sum(parcel.nbytes for parcel in list(self._parcels))

    def _queued(self, namespace: str, tokens: Tokens) -> int:
        ours = (parcel for parcel in list(self._parcels) if parcel.namespace == namespace)
        return max((common_prefix(parcel.tokens, tokens) for parcel in ours), default=0)

    def _copy(self, executor: Executor, tip: Span) -> bool:
        """Queue what the disk lacks of a resident path. Returns False if some had to wait."""
        engine, branch = executor.engine, executor.held.branches[min(tip.seqs)]
        tokens = tip.path_tokens()
        start = self._queued(tip.namespace, tokens)  # before the index, which it may be entering
        stored = self.disk.find(tip.namespace, tokens)
        start = max(start, stored.length)
        room = self._room()
        parcel = Parcel(tip.namespace, tokens)
        have = {piece.end for piece in stored.checkpoints}
        try:
            while start < tip.end and (parcel.nbytes < room or not parcel.blobs):
                end = min(page_start(start) + BLOCK_TOKENS, tip.end)
                blob = engine.save_block(branch.seq, start, end, lambda size: True)
                assert blob is not None
                parcel.blobs[start, end], start = blob, end
            for span in tip.ancestry():
                if (
                    span.end <= start
                    and span.end not in have
                    and (blob := _checkpoint(executor, span)) is not None
                ):
                    parcel.blobs[span.end, span.end] = blob
        except StateError as error:
            log.warning("%s; it is not saved to disk", error)
            engine.reset_scratch()
            return True
        parcel.blobs = dict(sorted(parcel.blobs.items()))
        parcel.tokens, parcel.tip = tokens[:start], tip if start == tip.end else None
        self._parcels.append(parcel)
        self._drained.clear()
        self.wake()
        return start == tip.end


def _checkpoint(executor: Executor, span: Span) -> Blob | None:
    """The checkpoint at the end of `span`, from RAM or from a branch that ends there."""
    if span.checkpoint is not None:
        return span.checkpoint.blob
    if executor.memory.needs_checkpoints:
        for seq in span.seqs:
            if executor.held.branches[seq].tip is span:
                return executor.engine.save_checkpoint(seq, lambda size: True)
    return None


def exact_part(span: Span) -> Span | None:
    """The end of what is still held of the path to `span`, and may be served to anyone."""
    return next((s for s in span.ancestry() if not (s.removed or s.private or s.approximate)), None)
