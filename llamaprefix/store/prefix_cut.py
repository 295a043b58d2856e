"""Cutting one prefix out of one scope of a store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from llamaprefix.core.span import Blob
from llamaprefix.errors import StateError, StoreError
from llamaprefix.store.addresses import Pages, page_start
from llamaprefix.store.directory import Directory
from llamaprefix.store.files import HEADER_BYTES
from llamaprefix.store.index import Index, Row

Shorten = Callable[[Blob, int, int], Blob]  # a block, its start and its new end in the prompt


@dataclass(frozen=True)
class PrefixCut:
    """`pages` has the prefix from `graft` on. Without `shorten`, a block goes whole or stays."""

    directory: Directory
    model: bytes
    pages: Pages
    graft: int
    shorten: Shorten | None

    def back_to(self, keep: int) -> int:
        """Delete all that starts with the prefix, and the prefix back to `keep` or to a fork.

        Returns the tokens removed. Each step is a transaction, since it may write a file.
        """
        removed = 0
        while True:
            with self.directory.writing() as index:
                if not (tops := index.starting_with(self.pages)):
                    return removed + self._cut_stump(index, keep)
                row = max(tops, key=lambda top: top.start)
                goes_on = index.rows("parent = ? AND start >= ?", row.id, len(self.pages.tokens))
                removed += self._delete(index, goes_on) + self._cut_back(index, row, keep)

    def _cut_stump(self, index: Index, keep: int) -> int:
        """Tails are evicted first, so only the start of the prompt may be left."""
        chain = index.chain(self.pages)
        if not chain.blocks or chain.blocks[-1].end != chain.length:
            return 0
        return self._cut_back(index, chain.blocks[-1], keep)

    def _cut_back(self, index: Index, row: Row, keep: int) -> int:
        """Cut the block, and then those before it, back to what something else needs."""
        removed, length = 0, len(self.pages.tokens)
        while True:
            forks = (child.start for child in index.rows("parent = ? AND start < end", row.id))
            warmed = row.warmed if row.warmed < length else 0
            needed = min(max(keep, warmed, row.start, *forks), length - 1)
            if needed >= row.end:
                return removed
            if needed > row.start:
                return removed + self._shorten(index, row, needed)
            removed += self._delete(index, [row])
            parents = index.rows("id = ? AND end = ?", row.parent, row.start)
            if not parents:
                return removed
            row = parents[0]

    def _shorten(self, index: Index, row: Row, end: int) -> int:
        """A block that can't be read, shortened or written again goes, with all that needs it."""
        directory, graft = self.directory, self.graft
        if self.shorten is None:
            return self._delete(index, [row])
        try:
            blob = self.shorten(directory.files.read(row.address), graft + row.start, graft + end)
        except (StateError, StoreError):
            return self._delete(index, [row])
        directory.files.delete(row.address)
        directory.delete(index, index.rows("parent = ? AND start > ?", row.id, end))
        index.delete(row)
        path = row.path[: 4 * (end - page_start(row.start))]
        shorter = replace(
            row, path=path, end=end, warmed=min(row.warmed, end), nbytes=HEADER_BYTES + blob.nbytes
        )
        try:
            directory.add(index, shorter, blob, self.model, self.pages.scope)
        except OSError:
            return row.end - end + self._delete(index, [shorter])
        return row.end - end

    def _delete(self, index: Index, rows: list[Row]) -> int:
        return sum(row.end - row.start for row in self.directory.delete(index, rows))
