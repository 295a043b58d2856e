"""Looking after a whole store, without a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llamaprefix.errors import StateError
from llamaprefix.store.directory import Directory
from llamaprefix.store.index import DamagedIndex, Row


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


def damaged(directory: Directory, track: Callable[[list[Row]], Iterable[Row]]) -> dict[Row, str]:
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


def prune(directory: Directory, bad: Iterable[Row], budget: int | None) -> None:
    """Delete the `bad` rows, stray files, and the least recently used beyond `budget`."""
    addresses = {row.address for row in bad}
    with directory.writing() as index:
        directory.delete(index, (row for row in index.rows("1") if row.address in addresses))
        if budget is not None:
            directory.shrink(index, budget, spare_from=2**63 - 1)
        directory.sweep(index)
        index.db.execute("DELETE FROM models WHERE model NOT IN (SELECT model FROM objects)")
