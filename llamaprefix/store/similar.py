"""Finding the stored paths that have some of a prompt's text, wherever in them it lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from llamaprefix.core.grams import GramIndex
from llamaprefix.core.tokens import Tokens
from llamaprefix.store.addresses import page_start, tokens_of
from llamaprefix.store.index import Index, Row

_MOST_PATHS = 16
_MOST_BLOCKS = 256  # that are looked at for them


class StoredGrams:
    """An index of one model's blocks by their grams. It is kept in memory, and holds no tokens.

    Other processes write the store too, so each search first reads the rows that have been used
    since the last. Call it only inside the directory's `reading`, which lets one thread in.
    """

    def __init__(self, models: list[bytes]) -> None:
        self._models = models
        self._blocks = GramIndex[int]()
        self._seen_until = 0

    def catch_up(self, index: Index) -> None:
        latest = index.scalar("SELECT max(used) FROM objects") or 0
        since = self._seen_until if self._seen_until <= latest else 0  # the clock has gone back
        query = "SELECT id, model, scope, path FROM objects WHERE used >= ? AND start < end"
        for row, model, scope, path in index.db.execute(f"{query} ORDER BY used", [since]):
            if model in self._models and type(path) is bytes and len(path) % 4 == 0:
                self._blocks.add(scope, tokens_of(path), row)
        self._seen_until = latest

    def paths(self, index: Index, scope: bytes, tokens: Tokens) -> Iterator[Tokens]:
        """Each to where its chat last ended. Those with the most of `tokens` come first."""
        covered: set[int] = set()
        found = 0
        for block, _ in Counter(self._blocks.find(scope, tokens)[::-1]).most_common(_MOST_BLOCKS):
            if block in covered or found == _MOST_PATHS:
                continue
            for row in index.rows("id = ? AND scope = ? AND start < end", block, scope):
                rows = index.ancestry(_latest_leaf(index, row))
                covered.update(each.id for each in rows)
                found += 1
                yield path_of(rows)


def path_of(ancestry: list[Row]) -> Tokens:
    """The tokens up to the end of the first block. A block has those of its own page."""
    pages = {page_start(row.start): row.path for row in reversed(ancestry)}
    return tokens_of(b"".join(pages.values()))


def _latest_leaf(index: Index, row: Row) -> Row:
    onward = "parent = ? AND start = ? AND start < end ORDER BY used DESC LIMIT 1"
    while children := index.rows(onward, row.id, row.end):
        row = children[0]
    return row
