"""Cutting chosen paths out of a scope, and keeping what other paths share with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from llamaprefix.core.targets import Overlap, Target
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.saved import first_cells
from llamaprefix.errors import StateError, StoreError
from llamaprefix.store.addresses import page_start, tokens_of
from llamaprefix.store.directory import Directory
from llamaprefix.store.files import HEADER_BYTES
from llamaprefix.store.index import DamagedIndex, Index, Row

Cuts = dict[Row, int]  # for each block that loses tokens, where it is to end


class ScopeTree:
    """The blocks of one scope, as the tree that their parents make."""

    def __init__(self, index: Index, scope: bytes) -> None:
        rows = index.rows("scope = ? AND start < end ORDER BY start DESC", scope)
        self._rows = {row.id: row for row in rows}  # children first
        self._continued = {(row.parent, row.start) for row in rows}

    def paths(self) -> list[Tokens]:
        return [self._path(row) for row in self._rows.values() if self._is_leaf(row)]

    def cuts(self, target: Target, held: Callable[[Tokens], int]) -> Cuts:
        """`held` says how much of a path memory still has, which stays here too."""
        cuts: Cuts = {}
        forks: defaultdict[int, int] = defaultdict(int)  # by block, where children that stay start
        for row in self._rows.values():
            end = max(row.start, forks[row.id])
            if end < row.end:
                path = self._path(row)
                if self._is_leaf(row) and not target(path):
                    end = row.end
                elif row.warmed > end and target(path[: row.warmed]) < Overlap.WHOLE:
                    end = max(row.warmed, held(path))
                else:
                    end = max(end, held(path))
            if end < row.end:
                cuts[row] = end
            if end > row.start:
                forks[row.parent] = max(forks[row.parent], row.start)
        return cuts

    def _is_leaf(self, row: Row) -> bool:
        return (row.id, row.end) not in self._continued

    def _path(self, row: Row) -> Tokens:
        pages = [row.path]
        while row.start:
            parent = self._rows.get(row.parent)
            if parent is None or not parent.start < row.start <= parent.end:
                raise DamagedIndex("a block has lost its parent")
            if page_start(row.start) == row.start:
                pages.append(parent.path)
            row = parent
        return tokens_of(b"".join(reversed(pages)))


def delete_whole(directory: Directory, index: Index, cuts: Cuts) -> int:
    """Delete the blocks of which nothing is to stay. Returns the tokens removed."""
    return _delete(directory, index, [row for row, end in cuts.items() if end <= row.start])


def shorten_the_rest(directory: Directory, cuts: Cuts, patience: float) -> int:
    """Each block takes a transaction, since it writes a file. Returns the tokens removed."""
    removed = 0
    for planned, end in cuts.items():
        if end > planned.start:
            with directory.writing(patience) as index:
                for row in index.rows("id = ? AND address = ?", planned.id, planned.address):
                    removed += _shorten(directory, index, row, end)
    return removed


def _shorten(directory: Directory, index: Index, row: Row, end: int) -> int:
    """A block that can't be read, shortened or written again goes, with all that needs it."""
    try:
        blob = first_cells(directory.files.read(row.address), end - row.start, row.end - row.start)
    except (StateError, StoreError):
        return _delete(directory, index, [row])
    model, scope = index.owners_of(row)
    directory.files.delete(row.address)
    directory.delete(index, index.rows("parent = ? AND start > ?", row.id, end))
    index.delete(row)
    shorter = replace(
        row,
        path=row.path[: 4 * (end - page_start(row.start))],
        end=end,
        warmed=row.warmed if row.warmed <= end else 0,
        nbytes=HEADER_BYTES + blob.nbytes,
    )
    try:
        directory.add(index, shorter, blob, model, scope)
    except OSError:
        return row.end - end + _delete(directory, index, [shorter])
    if children := index.rows("parent = ? AND start = ?", row.id, end):
        index.note("tails", shorter.address, max(child.used for child in children))
    return row.end - end


def _delete(directory: Directory, index: Index, rows: list[Row]) -> int:
    return sum(row.end - row.start for row in directory.delete(index, rows))
