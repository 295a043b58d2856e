"""The disk tier: one model's part of a store."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from llamaprefix.core import images
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Blob, Span
from llamaprefix.core.stored import NOTHING_STORED, DamagedPiece, Piece, Stored
from llamaprefix.core.targets import Target
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.engine.saved import for_kernel
from llamaprefix.errors import StateError, StoreError
from llamaprefix.store import cutting, deletion
from llamaprefix.store.addresses import Pages, name_of, scope_of, tokens_after
from llamaprefix.store.directory import WRITE_SECONDS, Directory, StoreBusy
from llamaprefix.store.files import HEADER_BYTES
from llamaprefix.store.index import Index, Row
from llamaprefix.store.models import Facts, ModelKey
from llamaprefix.store.similar import StoredGrams

log = logging.getLogger("llamaprefix")

_INDEX_GROWTH = 8 * 4096  # one more row can split a page of the table and of each index
_TIDY_EVERY = 256  # writes; eviction leaves the notes of scopes that have no objects
_PATIENCE = 3  # seconds that saving waits for another process's lock


@dataclass(eq=False)
class PendingWrite:
    """State of `tokens` on its way to disk, by (start, end), in order of start."""

    namespace: str
    tokens: Tokens
    blobs: dict[tuple[int, int], Blob] = field(default_factory=dict)
    tip: Span | None = None  # where the tokens end in the tree, unless more are to follow
    after: int = 0  # its request resumed from here or later
    graft: int = 0  # the tokens before this are a shared pin's, and are stored with that
    is_withdrawn: bool = False  # it must not be written after all

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(blob.nbytes for blob in self.blobs.values())


class DiskTier:
    """Finds, reads and writes one model's state. Any thread may call it, but never in a step.

    Each attention kernel has a key of its own, and stores values in its own order. A prompt is read
    from, and continued under, the key that has more of it, and its state is converted on the way.
    """

    def __init__(
        self, directory: Directory, model: ModelKey, budget: int, *, shifts: bool = False
    ) -> None:
        self.directory = directory
        self.model = model
        self.budget = budget
        self._keys = [model, *filter(None, [model.with_other_kernel()])]
        self._writes = itertools.count(1)
        self._grams = StoredGrams([key.key for key in self._keys]) if shifts else None

    @property
    def generation(self) -> int:
        """What was written in an earlier one may have been lost to damage since."""
        return self.directory.generation

    def find(self, namespace: str, tokens: Tokens, after: int = 0, graft: int = 0) -> Stored:
        """What is stored of `tokens`. A store that can't be read holds nothing."""
        scope = namespace, graft
        try:
            with self.directory.reading() as index:
                key, pages = self._longest(index, namespace, tokens, graft)
                chain = index.chain(pages, after - graft)
                checkpoints = index.checkpoints(pages, chain)
        except StoreError as error:
            log.debug("%s", error)
            return NOTHING_STORED
        if not chain.blocks:
            return Stored(after=after, scope=scope)
        prefix = tokens[: graft + chain.length].copy()
        beyond = tokens_after(chain.length, chain.blocks[-1].path)
        blocks, points = (
            _pieces(rows, graft, key is not self.model) for rows in (chain.blocks, checkpoints)
        )
        return Stored(prefix, blocks, points, beyond, after, scope)

    def similar(self, namespace: str, tokens: Tokens, start: int, graft: int) -> tuple[Stored, ...]:
        """The stored texts that have some of `tokens` from `start` on, at whatever position."""
        pin, paths = tokens[:graft], list[Tokens]()
        if self._grams is not None:
            with contextlib.suppress(StoreError), self.directory.reading() as index:
                self._grams.catch_up(index)
                for key in self._keys:
                    scope = scope_of(key.key, namespace, pin)
                    paths += self._grams.paths(index, scope, tokens[start:])
        texts = (np.concatenate([pin, path]) for path in paths if not images.has_any(path))
        found = (self.find(namespace, text, graft=graft) for text in texts)
        return tuple(stored for stored in found if stored.length)

    def read(self, piece: Piece) -> Blob:
        try:
            blob = self.directory.files.read(piece.address)
        except StoreError as error:  # as for want of a permission; the file may be sound
            raise StateError(str(error)) from error
        except StateError as error:
            raise DamagedPiece(str(error), piece) from error
        return (
            for_kernel(blob, is_transposed=self.model.is_transposed)
            if piece.is_of_other_kernel
            else blob
        )

    def discard(self, piece: Piece) -> bool:
        """Take a damaged piece out, with all that continues it. False if it was deleted already."""
        with contextlib.suppress(StoreError), self.directory.writing(patience=0.1) as index:
            rows = [row for row in index.rows("id = ?", piece.id) if row.address == piece.address]
            if not self.directory.delete(index, rows):
                return False
        self.directory.generation += 1
        return True

    def write(self, pending: PendingWrite) -> bool:
        """Returns False if the budget, or another process, left no place for all of it."""
        graft, namespace = pending.graft, pending.namespace
        with self.directory.writing(_PATIENCE) as index:
            key, pages = self._longest(index, namespace, pending.tokens, graft)
            if next(self._writes) % _TIDY_EVERY == 0:
                index.drop_unused_notes()
            index.redate(now := time.time_ns())
            now += bool(index.scalar("SELECT 1 FROM objects WHERE used = ?", now))  # a coarse clock
            _touch(index, pages, pending.after - graft, now)
            if graft:
                _touch(
                    index, self._longest(index, SHARED, pending.tokens[:graft], 0)[1], graft, now
                )
        for (first, stop), own in pending.blobs.items():
            try:
                blob = (
                    own if key is self.model else for_kernel(own, is_transposed=key.is_transposed)
                )
            except StateError as error:
                raise StoreError(str(error)) from error
            start, end, nbytes = first - graft, stop - graft, HEADER_BYTES + blob.nbytes
            row = Row(0, 0, pages.page(end), pages.path(end), start, end, 0, nbytes, now)
            with self.directory.writing(_PATIENCE) as index:
                key.register(index)
                names = name_of(namespace), name_of(deletion.owner_of(namespace))
                index.note("scopes", pages.scope, *names, graft)
                if not self._add(index, key, pages, row, blob):
                    return False
        with self.directory.writing(_PATIENCE) as index:
            chain = index.chain(pages, after=len(pages.tokens))
            is_whole = chain.length == len(pages.tokens)
            if is_whole and pending.tip is not None and pending.tip.warmed:
                mark = "UPDATE objects SET warmed = max(warmed, ?) WHERE id = ?"
                index.db.execute(mark, (chain.length, chain.blocks[-1].id))
        return is_whole

    def notice_loss(self) -> bool:
        """Start a new generation if the store was deleted. False means that it is locked."""
        try:
            with self.directory.writing(_PATIENCE):
                return True
        except StoreError as error:
            return not isinstance(error, StoreBusy)

    def size(self) -> int:
        """Of the whole store, every model's part included."""
        with contextlib.suppress(StoreError), self.directory.reading() as index:
            return index.total_bytes()
        return 0

    def other_settings(self) -> list[Facts | None]:
        """How each other key of this model differs, if the store has those but not this one."""
        with contextlib.suppress(StoreError), self.directory.reading() as index:
            related = self.model.related(index)
            if related.isdisjoint([each.key for each in self._keys]):
                return [self.model.differences(index, key) for key in sorted(related)]
        return []

    def clear(self) -> None:
        """Delete every namespace of this model, under whatever settings it was stored."""
        with self.directory.writing() as index:
            for key in self.model.related(index):
                self.directory.delete(index, index.rows("model = ?", key))
        self.directory.scrub()

    def forget(
        self,
        namespace: str,
        target: Target,
        held: Callable[[Tokens, int], int],
        shared_pins: Sequence[Tokens],
    ) -> int:
        """Delete the target's paths, back to a fork. Returns the tokens removed under this key.

        `held` says how much of a path, with its graft, memory still has. Where paths can't be
        read, all of the namespace goes: under another model, whose tokens may be others, and on a
        shared pin that is no longer known.
        """
        ours: cutting.Cuts = {}
        others: cutting.Cuts = {}
        with self.directory.writing() as index:
            related, own = self.model.related(index), [each.key for each in self._keys]
            for scope, graft in deletion.scopes_of(index, namespace).items():
                key = index.scalar("SELECT model FROM objects WHERE scope = ?", scope)
                pins = _shared_starts(index, related, graft, shared_pins) if key in related else []
                pin = next((p for p in pins if scope_of(key, namespace, p) == scope), None)
                if pin is None:
                    deletion.delete_scopes(self.directory, index, [scope])
                else:
                    cuts = _cuts_below(pin, cutting.ScopeTree(index, scope), target, held)
                    (ours if key in own else others).update(cuts)
            removed = cutting.delete_whole(self.directory, index, ours)
            cutting.delete_whole(self.directory, index, others)
        removed += cutting.shorten_the_rest(self.directory, ours, WRITE_SECONDS)
        cutting.shorten_the_rest(self.directory, others, WRITE_SECONDS)
        self.directory.scrub()
        return removed

    def _add(self, index: Index, key: ModelKey, pages: Pages, row: Row, blob: Blob) -> bool:
        """Another process may have stored it, or evicted what it continues, since it was copied."""
        parent = None
        if row.start:
            parent, length = index.block_before(pages, row.start)
            if parent is None or length < row.start:
                return False
        if row.start < row.end:
            is_stored = index.block_before(pages, row.end)[1] == row.end
        else:
            assert parent is not None
            is_stored = bool(
                index.rows("parent = ? AND start = end AND end = ?", parent.id, row.end)
            )
        if is_stored:
            return True
        room = self.budget - row.nbytes - 2 * len(row.path) - _INDEX_GROWTH
        spared = index.scalar("SELECT total(bytes) FROM objects WHERE used >= ?", row.used)
        if spared > room or not self.directory.shrink(index, room, row.used):
            return False
        if parent is not None and not index.rows("id = ?", parent.id):
            return False
        row = replace(row, parent=parent.id if parent else 0)
        self.directory.add(index, row, blob, key.key, pages.scope)
        return True

    def _longest(
        self, index: Index, namespace: str, tokens: Tokens, graft: int
    ) -> tuple[ModelKey, Pages]:
        """The key that has the most of `tokens`. In a tie, it is our own."""

        def pages(key: ModelKey) -> Pages:
            return Pages(scope_of(key.key, namespace, tokens[:graft]), tokens[graft:])

        choices = [(key, pages(key)) for key in self._keys]
        return max(choices, key=lambda choice: index.chain(choice[1], len(tokens)).length)


def _touch(index: Index, pages: Pages, after: int, now: int) -> None:
    """Date a path, with the checkpoints that its request may have resumed from or passed."""
    chain = index.chain(pages, after)
    checkpoints = index.checkpoints(pages, chain)
    used = [row for row in checkpoints if row.end >= after] or checkpoints[-1:]
    for row in (*chain.blocks[-1:], *used):
        index.touch(row, min(row.end, chain.length), now)


def _shared_starts(
    index: Index, keys: set[bytes], graft: int, pins: Sequence[Tokens]
) -> list[Tokens]:
    """What the tokens before a scope's graft may be: the start of a pin, in memory or stored."""
    if not graft:
        return [NO_TOKENS]
    stored = (
        path for key in keys for path in cutting.ScopeTree(index, scope_of(key, SHARED)).paths()
    )
    return [pin[:graft] for pin in (*pins, *stored)]


def _cuts_below(
    pin: Tokens, tree: cutting.ScopeTree, target: Target, held: Callable[[Tokens, int], int]
) -> cutting.Cuts:
    return tree.cuts(
        lambda path: target(np.concatenate([pin, path])),
        lambda path: held(np.concatenate([pin, path]), len(pin)) - len(pin),
    )


def _pieces(rows: list[Row], graft: int, is_of_other_kernel: bool) -> tuple[Piece, ...]:
    return tuple(
        Piece(row.id, row.address, graft + row.start, graft + row.end, is_of_other_kernel)
        for row in rows
    )
