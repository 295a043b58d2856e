"""Looking after a whole store, without a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llamaprefix.errors import StateError, StoreError
from llamaprefix.store.directory import Directory
from llamaprefix.store.index import DamagedIndex, Row

Track = Callable[[list[Row]], Iterable[Row]]  # shows progress


@dataclass(frozen=True)
class Share:
    """What one model, with one set of settings, has in a store."""

    model: bytes
    name: str
    namespaces: int
    tokens: int
    checkpoints: int
    nbytes: int
    used: int  # in nanoseconds since 1970


def shares(directory: Directory) -> list[Share]:
    query = """
        SELECT model, coalesce(name, '?'), count(DISTINCT scope), sum(end - start),
            sum(start = end), sum(bytes), max(used)
        FROM objects LEFT JOIN models USING (model) GROUP BY model ORDER BY max(used) DESC"""
    with directory.reading() as index:
        index.rows("1")  # raises if one makes no sense
        rows = index.db.execute(query).fetchall()
        if not all(type(row[0]) is bytes for row in rows):
            raise DamagedIndex("a row names no model")
    return [Share(*row) for row in rows]


def damaged(directory: Directory, track: Track) -> dict[Row, str]:
    """Read every file, and say what is wrong with each bad one. A damaged index raises."""
    with directory.reading() as index:
        rows = index.rows("1")
        if index.scalar("PRAGMA integrity_check") != "ok":
            raise DamagedIndex("it fails SQLite's integrity check")
        if index.scalar("SELECT bytes FROM total") != sum(row.nbytes for row in rows):
            raise DamagedIndex("its total is wrong")
    faults = {}
    for row in track(rows):
        try:
            directory.files.read(row.address)
        except StateError as error:
            faults[row] = str(error)
    with directory.reading() as index:  # a running process may have evicted it meanwhile
        stored = {row.address for row in index.rows("1")}
    return {row: fault for row, fault in faults.items() if row.address in stored}


def prune(directory: Directory, track: Track, budget: int | None) -> None:
    """Delete damaged and stray files, and the least recently used beyond `budget`."""
    try:
        with directory.writing() as index:
            index.db.execute(
                "UPDATE total SET bytes = (SELECT coalesce(sum(bytes), 0) FROM objects)"
            )
        bad = {row.address for row in damaged(directory, track)}
    except StoreError:  # a damaged index has now been emptied, and any other fault comes again
        bad = set()
    with directory.writing() as index:
        directory.delete(index, (row for row in index.rows("1") if row.address in bad))
        if budget is not None:
            directory.shrink(index, budget, spare_from=2**63 - 1)
        directory.sweep(index)
    directory.scrub()
