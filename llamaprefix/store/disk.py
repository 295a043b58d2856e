"""The disk tier: one model's part of a store."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llamaprefix.core.span import Blob, Span
from llamaprefix.core.stored import NOTHING_STORED, DamagedPiece, Piece, Stored
from llamaprefix.core.tokens import Tokens
from llamaprefix.errors import StateError, StoreError
from llamaprefix.store.addresses import Pages, page_start, scope_of, tokens_after
from llamaprefix.store.directory import Directory, StoreBusy
from llamaprefix.store.files import HEADER_BYTES
from llamaprefix.store.index import Index, Row

log = logging.getLogger("llamaprefix")

_INDEX_GROWTH = 8 * 4096  # one more row can split a page of the table and of each index
_PATIENCE = 3  # seconds that saving waits for another process's lock

Shorten = Callable[[Blob, int, int], Blob]  # a block, its start and its new end


@dataclass(eq=False)
class Parcel:
    """State of `tokens` on its way to disk, by (start, end), in order of start."""

    namespace: str
    tokens: Tokens
    blobs: dict[tuple[int, int], Blob] = field(default_factory=dict)
    tip: Span | None = None  # where the tokens end in the tree, unless more are to follow
    after: int = 0  # its request resumed from here or later

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(blob.nbytes for blob in self.blobs.values())


class DiskTier:
    """Finds, reads and writes one model's state. Any thread may call it, but never in a step."""

    def __init__(self, directory: Directory, model: bytes, name: str, budget: int) -> None:
        self.budget = budget
        self._directory = directory
        self._model = model
        self._name = name

    @property
    def generation(self) -> int:
        """What was written in an earlier one may have been lost to damage since."""
        return self._directory.generation

    def find(self, namespace: str, tokens: Tokens, after: int = 0) -> Stored:
        """What is stored of `tokens`. A store that can't be read holds nothing."""
        pages = self._pages(namespace, tokens)
        try:
            with self._directory.reading() as index:
                chain = index.chain(pages, after)
                checkpoints = index.checkpoints(pages, chain)
        except StoreError as error:
            log.debug("%s", error)
            return NOTHING_STORED
        beyond = tokens_after(chain.length, chain.blocks[-1].path) if chain.blocks else ()
        prefix = tokens[: chain.length].copy()
        return Stored(prefix, _pieces(chain.blocks), _pieces(checkpoints), beyond, after)

    def read(self, piece: Piece) -> Blob:
        try:
            return self._directory.files.read(piece.address)
        except StoreError as error:  # the process is short of something; the file may be sound
            raise StateError(str(error)) from error
        except StateError as error:
            raise DamagedPiece(str(error), piece) from error

    def discard(self, piece: Piece) -> None:
        """Take a damaged piece out of the store, with all that continues it."""
        self._directory.generation += 1
        with contextlib.suppress(StoreError), self._directory.writing(patience=0.1) as index:
            rows = index.rows("id = ?", piece.id)
            self._directory.delete(index, (row for row in rows if row.address == piece.address))

    def write(self, parcel: Parcel) -> bool:
        """Returns False if the budget, or another process, left no place for all of it."""
        pages = self._pages(parcel.namespace, parcel.tokens)
        with self._directory.writing(_PATIENCE) as index:
            now = max(
                time.time_ns(),
                *(row.used + 1 for row in index.rows("1 ORDER BY used DESC LIMIT 1")),
                0,
            )
            index.db.execute(
                "INSERT OR IGNORE INTO models VALUES (?, ?)", (self._model, self._name)
            )
            chain = index.chain(pages, parcel.after)
            for used in (*chain.blocks[-1:], *index.checkpoints(pages, chain)[-1:]):
                index.touch(used, now)
        for (start, end), blob in parcel.blobs.items():
            row = Row(
                0,
                0,
                pages.page(end),
                pages.path(end),
                start,
                end,
                0,
                HEADER_BYTES + blob.nbytes,
                now,
            )
            with self._directory.writing(_PATIENCE) as index:
                if not self._add(index, pages, row, blob):
                    return False
        with self._directory.writing(_PATIENCE) as index:
            chain = index.chain(pages, after=len(parcel.tokens))
            is_whole = chain.length == len(parcel.tokens)
            if is_whole and parcel.tip is not None and parcel.tip.warmed:
                mark = "UPDATE objects SET warmed = max(warmed, ?) WHERE id = ?"
                index.db.execute(mark, (chain.length, chain.blocks[-1].id))
        return is_whole

    def notice_loss(self) -> bool:
        """Start a new generation if the store was deleted. False means that it is locked."""
        try:
            with self._directory.writing(_PATIENCE):
                return True
        except StoreError as error:
            return not isinstance(error, StoreBusy)

    def size(self) -> int:
        """Of the whole store, every model's part included."""
        with contextlib.suppress(StoreError), self._directory.reading() as index:
            return index.total_bytes()
        return 0

    def clear(self, namespace: str | None) -> None:
        """Delete one namespace of this model, or all of them."""
        with self._directory.writing() as index:
            if namespace is None:
                rows = index.rows("model = ?", self._model)
            else:
                rows = index.rows("scope = ?", scope_of(self._model, namespace))
            self._directory.delete(index, rows)

    def forget(self, namespace: str, prefix: Tokens, keep: int, shorten: Shorten) -> int:
        """Delete all that starts with `prefix`, and the prefix back to `keep` or to a fork.

        Returns the tokens removed. Each step is a transaction, since it may write a file.
        """
        pages, removed = self._pages(namespace, prefix), 0
        while True:
            with self._directory.writing() as index:
                if not (tops := index.starting_with(pages)):
                    return removed + self._forget_stump(index, pages, keep, shorten)
                row = max(tops, key=lambda top: top.start)
                goes_on = index.rows("parent = ? AND start >= ?", row.id, len(prefix))
                removed += sum(r.end - r.start for r in self._directory.delete(index, goes_on))
                removed += self._cut_back(index, pages, row, keep, shorten)

    def _forget_stump(self, index: Index, pages: Pages, keep: int, shorten: Shorten) -> int:
        """Tails are evicted first, so only the start of the prompt may be left."""
        chain = index.chain(pages)
        if not chain.blocks or chain.blocks[-1].end != chain.length:
            return 0
        return self._cut_back(index, pages, chain.blocks[-1], keep, shorten)

    def _cut_back(self, index: Index, pages: Pages, row: Row, keep: int, shorten: Shorten) -> int:
        """Cut the block, and then those before it, back to what something else needs."""
        removed, directory = 0, self._directory
        while True:
            forks = (child.start for child in index.rows("parent = ? AND start < end", row.id))
            warmed = row.warmed if row.warmed < len(pages.tokens) else 0
            needed = min(max(keep, warmed, row.start, *forks), len(pages.tokens) - 1)
            if needed >= row.end:
                return removed
            if needed > row.start:
                return removed + self._shorten(index, pages, row, needed, shorten)
            removed += sum(r.end - r.start for r in directory.delete(index, [row]))
            parents = index.rows("id = ? AND end = ?", row.parent, row.start)
            if not parents:
                return removed
            row = parents[0]

    def _shorten(self, index: Index, pages: Pages, row: Row, end: int, shorten: Shorten) -> int:
        directory = self._directory
        try:
            blob = shorten(directory.files.read(row.address), row.start, end)
        except StateError:
            return sum(r.end - r.start for r in directory.delete(index, [row]))
        directory.delete(index, index.rows("parent = ? AND start > ?", row.id, end))
        directory.files.delete(row.address)
        index.delete(row)
        path = row.path[: 4 * (end - page_start(row.start))]
        shorter = replace(
            row, path=path, end=end, warmed=min(row.warmed, end), nbytes=HEADER_BYTES + blob.nbytes
        )
        directory.add(index, shorter, blob, self._model, pages.scope)
        return row.end - end

    def _add(self, index: Index, pages: Pages, row: Row, blob: Blob) -> bool:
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
        if spared > room or not self._directory.shrink(index, room, row.used):
            return False
        if parent is not None and not index.rows("id = ?", parent.id):
            return False
        row = replace(row, parent=parent.id if parent else 0)
        self._directory.add(index, row, blob, self._model, pages.scope)
        return True

    def _pages(self, namespace: str, tokens: Tokens) -> Pages:
        return Pages(scope_of(self._model, namespace), tokens)


def _pieces(rows: list[Row]) -> tuple[Piece, ...]:
    return tuple(Piece(row.id, row.address, row.start, row.end) for row in rows)
