"""A store's folder, shared by any number of processes. docs/disk.md gives the format.

SQLite's write lock orders all changes. A file is complete before its row is committed, and is
deleted before its row is, so a killed writer leaves at most one stray file, which `pending` names.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from llamaprefix import forking
from llamaprefix.core.span import Blob
from llamaprefix.errors import StoreError
from llamaprefix.store.files import Files, private
from llamaprefix.store.index import SCHEMA, DamagedIndex, Index, Row

log = logging.getLogger("llamaprefix")

FOLDER = "llamaprefix-v1"  # a later format takes another folder, and leaves this one be
_READ_SECONDS, WRITE_SECONDS = 0.5, 60
_KNOCK_MS, _BETWEEN_KNOCKS = 10, 0.04
_DAMAGE_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# A flipped bit in the header, the schema or a text has no code of its own.
_DAMAGE_MESSAGES = re.compile(
    "no such (table|column)|has no column|has .* columns but|unsupported file format|not decode"
)


class StoreBusy(StoreError):
    """Another process has held the index's lock for longer than we would wait."""


class Directory:
    def __init__(self, parent: str | os.PathLike[str], *, heals: bool = True) -> None:
        self._heals = heals
        self.folder = Path(parent).expanduser().absolute() / FOLDER
        self.files = Files(self.folder)
        self._index = self.folder / "index.sqlite3"
        self._pending = self.folder / "pending"
        self._reading = forking.fork_safe_lock()  # a child would take SQLite's locks for its own
        self._read_seconds = _READ_SECONDS
        self.generation = 1  # rises whenever this process finds that stored state was lost

    @classmethod
    def open(cls, parent: str | os.PathLike[str]) -> Directory:
        """Make sure that there is a store, and that it can be written."""
        directory = cls(parent)
        with contextlib.suppress(StoreError), directory.writing():  # heals a damaged index
            pass
        with directory.writing():
            os.close(private(directory._pending, os.O_CREAT | os.O_WRONLY))
        return directory

    @contextlib.contextmanager
    def reading(self) -> Iterator[Index]:
        """Once it has waited in vain for a lock, it waits no more until a read succeeds."""
        with self._reading, self._connection(self._read_seconds) as db:
            self._read_seconds = 0
            db.execute("BEGIN")
            version = Index(db).scalar("PRAGMA schema_version")
            self._read_seconds = _READ_SECONDS
            if not version:
                raise StoreError(f"{self.folder} has no index yet")
            yield Index(db)

    @contextlib.contextmanager
    def writing(self, patience: float = WRITE_SECONDS) -> Iterator[Index]:
        """One transaction. It makes the store, or makes it anew, if need be."""
        with self._connection(patience, create=True) as db:
            # Checksums catch what a power cut leaves, so nothing waits for the device.
            db.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            if not self._index.stat().st_size:
                db.execute("PRAGMA auto_vacuum = FULL")
            _wait_for_readers(db, patience)
            db.execute("BEGIN IMMEDIATE")
            index = Index(db)
            if not index.scalar("SELECT count(*) FROM sqlite_master"):
                for statement in SCHEMA:
                    db.execute(statement)
                self.sweep(index)
                self.generation += 1
            self._settle_pending(index)
            yield index
            db.execute("COMMIT")

    def add(self, index: Index, row: Row, blob: Blob, model: bytes, scope: bytes) -> int:
        """At most once in a transaction."""
        inserted = index.insert(row, model, scope)
        with open(self._pending, "wb", opener=private) as pending:
            pending.write(row.address + str(inserted).encode())
        try:
            self.files.write(row.address, blob)
        except OSError:
            self.files.delete(row.address)
            raise
        return inserted

    def delete(self, index: Index, rows: Iterable[Row]) -> list[Row]:
        """Delete the rows and all that continues them, deepest first. Returns what went."""
        leaving = {row.id: row for row in rows}
        stack = list(leaving)
        while stack:
            children = [
                row for row in index.rows("parent = ?", stack.pop()) if row.id not in leaving
            ]
            leaving |= {row.id: row for row in children}
            stack += (row.id for row in children)
        gone = sorted(leaving.values(), key=lambda row: -row.start)
        for row in gone:  # files first, since on a full disk SQLite's journal needs their room
            self.files.delete(row.address)
        for row in gone:
            index.delete(row)
        return gone

    def scrub(self, patience: float = WRITE_SECONDS) -> None:
        """Rebuild the index. SQLite zeroes a deleted row, but not copies left by moving it."""
        with self.writing(patience) as index:
            index.drop_unused_notes()
        with self._connection(patience) as db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY")
            try:
                db.execute("VACUUM")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
                log.warning("no room to rebuild the index in %s; `store prune` will", self.folder)

    def shrink(self, index: Index, budget: int, spare_from: int) -> bool:
        """Evict the least recently used, tails first, but nothing used since `spare_from`."""
        while index.total_bytes() > budget:
            if not (oldest := index.rows("used < ? ORDER BY used, start DESC LIMIT 1", spare_from)):
                return False
            self.delete(index, oldest)
        return True

    def sweep(self, index: Index) -> int:
        """Delete our files that have no row. Returns how many."""
        strays = set(self.files.addresses()) - {row.address for row in index.rows("1")}
        for stray in strays:
            self.files.delete(stray)
        return len(strays)

    def _settle_pending(self, index: Index) -> None:
        with contextlib.suppress(FileNotFoundError):
            note = self._pending.read_bytes()
            address, number = note[:16], note[16:34]
            if number.isdigit() and address not in (
                r.address for r in index.rows("id = ?", int(number))
            ):
                self.files.delete(address)
            self._pending.unlink()

    @contextlib.contextmanager
    def _connection(self, patience: float, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """One for each transaction, so that threads, forks and a new index need no care."""
        try:
            if create and not self._index.exists():
                self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.mkdir(0o700, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.close(private(self._index, os.O_CREAT | os.O_EXCL))
            uri = f"{self._index.as_uri()}?mode=rw"
            with contextlib.closing(
                sqlite3.connect(uri, patience, isolation_level=None, uri=True)
            ) as db:
                yield db
        except StoreError:
            raise
        except (sqlite3.Error, UnicodeDecodeError, OverflowError) as error:
            name = getattr(error, "sqlite_errorname", "")
            if self._heals and _is_damage(error, name):
                log.warning("the index in %s is damaged; the store starts again", self.folder)
                self.generation += 1
                with contextlib.suppress(OSError):
                    os.truncate(self._index, 0)
            kind = StoreBusy if name.startswith("SQLITE_BUSY") else StoreError
            raise kind(f"can't use the index in {self.folder}: {error}") from error
        except (OSError, MemoryError) as error:
            raise StoreError(f"can't use {self.folder}: {error}") from error


def _is_damage(error: Exception, code: str) -> bool:
    """Only these empty the store. Any other error may pass, as a lock or an interrupt does."""
    if isinstance(error, DamagedIndex | UnicodeDecodeError | OverflowError):
        return True
    return code.startswith(_DAMAGE_CODES) or bool(_DAMAGE_MESSAGES.search(str(error)))


def _wait_for_readers(db: sqlite3.Connection, patience: float) -> None:
    """A commit that waits for a slow reader keeps every new reader out, so wait in short tries."""
    deadline = time.monotonic() + patience
    db.execute(f"PRAGMA busy_timeout = {_KNOCK_MS}")
    while True:
        try:
            db.executescript("BEGIN EXCLUSIVE; COMMIT")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(_BETWEEN_KNOCKS)
    db.execute(f"PRAGMA busy_timeout = {round(1000 * patience)}")
