"""The queries on a store's SQLite index. A row is a hint: only its file's checksum is trusted."""

from __future__ import annotations

import bisect
import sqlite3
from dataclasses import dataclass
from typing import Any

from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.store.addresses import Pages, address, page_start

SCHEMA = (
    """CREATE TABLE objects (
        id INTEGER PRIMARY KEY, parent INTEGER, page BLOB, path BLOB, start INTEGER, end INTEGER,
        warmed INTEGER, address BLOB, model BLOB, scope BLOB, bytes INTEGER, used INTEGER)""",
    "CREATE INDEX blocks_by_path ON objects (page, path) WHERE start < end",
    "CREATE INDEX checkpoints_by_block ON objects (parent) WHERE start = end",
    "CREATE INDEX objects_by_parent ON objects (parent)",
    "CREATE INDEX objects_by_age ON objects (used, start DESC)",
    "CREATE TABLE total (bytes INTEGER)",
    "INSERT INTO total VALUES (0)",
    "CREATE TABLE models (model BLOB PRIMARY KEY, name TEXT) WITHOUT ROWID",
    "CREATE TABLE weights (identity TEXT PRIMARY KEY, digest BLOB) WITHOUT ROWID",
)
# A store may lack these, or their rows for some of its objects. They are made when first written.
_NOTES = {
    "scopes": "scope BLOB PRIMARY KEY, namespace BLOB, owner BLOB, graft INTEGER",
    "settings": "model BLOB PRIMARY KEY, weights BLOB, facts TEXT",
    "clock": "offset REAL PRIMARY KEY",
    "deletions": "kind TEXT, subject BLOB, origin BLOB, number INTEGER,"
    " PRIMARY KEY (kind, subject, origin, number)",
    "tails": "address BLOB PRIMARY KEY, used INTEGER",
}
_COLUMNS = "id, parent, page, path, start, end, warmed, bytes, used"


class DamagedIndex(sqlite3.DatabaseError):
    """SQLite has no checksums, so this is damage that only the meaning of a row shows."""


@dataclass(frozen=True)
class Row:
    """A block of positions [start, end), or a checkpoint if the two are equal."""

    id: int
    parent: int  # the block that has position start - 1, or 0
    page: bytes
    path: bytes
    start: int
    end: int
    warmed: int  # where a warmed prefix ends in it, or 0
    nbytes: int
    used: int

    def __post_init__(self) -> None:
        numbers = (self.id, self.parent, self.start, self.end, self.warmed, self.nbytes, self.used)
        if not (
            all(type(number) is int and number >= 0 for number in numbers)
            and type(self.page) is type(self.path) is bytes
            and 0 <= page_start(self.end - 1) <= self.start <= self.end
            and len(self.path) == 4 * (self.end - page_start(self.end - 1))
        ):
            raise DamagedIndex("a row makes no sense")

    @property
    def address(self) -> bytes:
        return address(self.page, self.start, self.path)


@dataclass(frozen=True)
class Chain:
    """The blocks that cover a prompt's first `length` tokens. One may overlap the next."""

    blocks: list[Row]
    length: int


class Index:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def rows(self, where: str, *values: object) -> list[Row]:
        found = self.db.execute(f"SELECT {_COLUMNS}, address FROM objects WHERE {where}", values)
        rows = [(Row(*columns), stored) for *columns, stored in found]
        if any(row.address != stored for row, stored in rows):
            raise DamagedIndex("a row does not match its address")
        return [row for row, _ in rows]

    def scalar(self, query: str, *values: object) -> Any:
        row = self.db.execute(query, values).fetchone()
        return row and row[0]

    def note(self, table: str, *values: object) -> None:
        self.db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({_NOTES[table]}) WITHOUT ROWID")
        self.db.execute(
            f"INSERT OR IGNORE INTO {table} VALUES (?{', ?' * len(values[1:])})", values
        )

    def notes(self, table: str, where: str = "1", *values: object) -> list[Any]:
        if not self._has(table):
            return []
        return self.db.execute(f"SELECT * FROM {table} WHERE {where}", values).fetchall()

    def distinct(self, column: str) -> set[bytes]:
        """The models or the scopes that have objects."""
        found = self.db.execute(f"SELECT DISTINCT {column} FROM objects")
        return {value for (value,) in found if type(value) is bytes}

    def drop_unused_notes(self) -> None:
        keys = {"models": "model", "settings": "model", "scopes": "scope", "tails": "address"}
        for table, key in keys.items():
            if self._has(table):
                self.db.execute(
                    f"DELETE FROM {table} WHERE {key} NOT IN (SELECT {key} FROM objects)"
                )

    def total_bytes(self) -> int:
        """Of the files and of the index itself."""
        files = self.scalar("SELECT bytes FROM total")
        if type(files) is not int or files < 0:
            raise DamagedIndex("the total makes no sense")
        return files + int(self.scalar("PRAGMA page_count") * self.scalar("PRAGMA page_size"))

    def chain(self, pages: Pages, after: int = 0) -> Chain:
        """The longest stored prefix, to the token. It lists at most one block before `after`."""

        def in_page(start: int) -> tuple[Row | None, int]:
            return self.block_before(pages, min(start + BLOCK_TOKENS, len(pages.tokens)))

        # A page is stored only if all before it are, so the last one is found by bisection.
        starts = range(0, len(pages.tokens), BLOCK_TOKENS)
        count = bisect.bisect_left(starts, True, key=lambda start: in_page(start)[0] is None)
        last, length = in_page(starts[count - 1]) if count else (None, 0)
        blocks, stop = [], length
        while last is not None:
            if not _covers(last, pages, stop):
                raise DamagedIndex("a block is not where its child says")
            blocks.append(last)
            stop = last.start
            last = self._parent(last) if stop >= max(1, after) else None
        return Chain(blocks[::-1], length)

    def ancestry(self, row: Row) -> list[Row]:
        """The block, and then those on the way to it."""
        rows = [row]
        while rows[-1].start:
            rows.append(self._parent(rows[-1]))
        return rows

    def touch(self, row: Row, stop: int, now: int) -> None:
        """Note a use of the row up to `stop`, and of every block on the way to it.

        A block that the way leaves before its end keeps a date of its own for that tail, or one
        chat's first question would live as long as the system prompt that it shares a block with.
        """
        way = self.db.execute(
            """WITH RECURSIVE way (id, stop) AS (
                VALUES (?, ?) UNION SELECT parent, start FROM objects JOIN way USING (id))
            SELECT id, address, used, stop < end FROM objects JOIN way USING (id)""",
            (row.id, stop),
        ).fetchall()
        self._forget_tails([name for _, name, _, is_part in way if not is_part])
        for _, name, used, is_part in way:
            if is_part:
                self.note("tails", name, used)
        self.db.executemany("UPDATE objects SET used = ? WHERE id = ?", [(now, r[0]) for r in way])

    def tails_used_before(self, oldest: int) -> list[Row]:
        if not self._has("tails"):
            return []
        return self.rows("address IN (SELECT address FROM tails WHERE used < ?)", oldest)

    def is_new_clock(self, offset: float) -> bool:
        """Note the wall clock's offset from the monotonic one. False if it was noted already."""
        if self.notes("clock", "abs(offset - ?) < 1", offset):
            return False
        self.db.execute("DROP TABLE IF EXISTS clock")
        self.note("clock", offset)
        return True

    def redate(self, now: int, back: int = 0) -> None:
        """Move every date `back`, and any that is still in the future to `now`."""
        if back or self.scalar("SELECT 1 FROM objects WHERE used > ?", now):
            for table in filter(self._has, ("objects", "tails")):
                self.db.execute(f"UPDATE {table} SET used = max(0, min(used - ?, ?))", (back, now))

    def checkpoints(self, pages: Pages, chain: Chain) -> list[Row]:
        """Those on the chain's own path, in order."""
        rows = (row for b in chain.blocks for row in self.rows("parent = ? AND start = end", b.id))
        on_path = (row for row in rows if row.end <= chain.length and _is_of(row, pages, row.end))
        return sorted(on_path, key=lambda row: row.end)

    def owners_of(self, row: Row) -> tuple[bytes, bytes]:
        """Its model and its scope."""
        query = "SELECT model, scope FROM objects WHERE id = ?"
        model, scope = self.db.execute(query, (row.id,)).fetchone()
        return model, scope

    def insert(self, row: Row, model: bytes, scope: bytes) -> int:
        """Returns the row's id, which is a new one if `row.id` is 0."""
        values = (row.id or None, *list(vars(row).values())[1:], row.address, model, scope)
        query = f"INSERT INTO objects ({_COLUMNS}, address, model, scope) VALUES (?{', ?' * 11})"
        inserted = self.db.execute(query, values).lastrowid
        self.db.execute("UPDATE total SET bytes = bytes + ?", (row.nbytes,))
        self._forget_tails([row.address])
        assert inserted is not None
        return inserted

    def delete(self, row: Row) -> None:
        if self.db.execute("DELETE FROM objects WHERE id = ?", (row.id,)).rowcount:
            self.db.execute("UPDATE total SET bytes = bytes - ?", (row.nbytes,))

    def block_before(self, pages: Pages, end: int) -> tuple[Row | None, int]:
        """How far the prompt is stored, up to `end` and within its page, and the block there."""
        best, length = None, page_start(end - 1)
        # In the order of paths, the longest match is a neighbour of the prompt's own path.
        for side in ("path >= ? ORDER BY path", "path < ? ORDER BY path DESC"):
            where = f"start < end AND page = ? AND {side} LIMIT 1"
            for row in self.rows(where, pages.page(end), pages.path(end)):
                if (agreed := min(end, pages.agreement(end, row.path))) > length:
                    best, length = row, agreed
        while best is not None and best.start >= length:  # the match ends in an ancestor of it
            best = self._parent(best)
        return best, length

    def _forget_tails(self, addresses: list[bytes]) -> None:
        if self._has("tails"):
            self.db.executemany("DELETE FROM tails WHERE address = ?", zip(addresses))

    def _has(self, table: str) -> bool:
        return bool(self.scalar("SELECT 1 FROM sqlite_master WHERE name = ?", table))

    def _parent(self, row: Row) -> Row:
        if not (parents := self.rows("id = ? AND start < ?", row.parent, row.start)):
            raise DamagedIndex("a block has lost its parent")
        return parents[0]


def _is_of(row: Row, pages: Pages, stop: int) -> bool:
    """Whether the row, by its page and its path, is state of this prompt up to `stop`."""
    return row.page == pages.page(stop) and pages.agreement(stop, row.path) >= stop


def _covers(row: Row, pages: Pages, stop: int) -> bool:
    return page_start(stop - 1) <= row.start < stop <= row.end and _is_of(row, pages, stop)
