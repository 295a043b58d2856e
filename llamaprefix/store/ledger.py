"""Counting deletions, so that a host that was away can tell which it has missed.

A ledger is a version vector for each namespace and each tenant: how many deletions every *origin*,
which is one life of a server, has ordered there. It has hashes of their names, and no text.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

import xxhash

from llamaprefix.errors import StoreError
from llamaprefix.store.addresses import name_of
from llamaprefix.store.deletion import owner_of
from llamaprefix.store.directory import Directory

log = logging.getLogger("llamaprefix")

NAMESPACE, TENANT = b"n", b"t"  # a subject is one of these, and then the name's hash
_DELETE_EARLIER = (
    "DELETE FROM deletions WHERE kind = ? AND subject = ? AND origin = ? AND number < ?"
)
_TYPES = [bytes, bytes, int]  # of a sound row


class Entry(NamedTuple):
    subject: bytes
    origin: bytes
    number: int  # of the latest deletion; it stands for the earlier ones too


def subjects_of(namespace: str) -> tuple[bytes, bytes]:
    """Those whose deletions concern the namespace: itself, and its tenant."""
    return NAMESPACE + name_of(namespace), TENANT + name_of(owner_of(namespace))


def concerns(subjects: set[bytes], namespace: str) -> bool:
    """Whether a deletion of those subjects takes that namespace."""
    return not subjects.isdisjoint(subjects_of(namespace))


class Ledger:
    """The deletions that a server has ordered, or those that a replica has carried out.

    With a directory it outlives the process. It is not thread-safe, but for `store`.
    """

    def __init__(self, kind: Literal["ordered", "done"], directory: Directory | None) -> None:
        self.checksum = 0  # equal for equal ledgers
        self._kind = kind
        self._directory = directory
        self._numbers: dict[bytes, dict[bytes, int]] = {}
        if directory is not None:
            with directory.writing() as index:
                rows = index.notes("deletions", "kind = ?", kind)
            self.add(Entry(*row[1:]) for row in rows if list(map(type, row[1:])) == _TYPES)

    def entries(self, subjects: Iterable[bytes] | None = None) -> list[Entry]:
        return [
            Entry(subject, *counted)
            for subject in (self._numbers if subjects is None else subjects)
            for counted in self._numbers.get(subject, {}).items()
        ]

    def number(self, subject: bytes, origin: bytes) -> int:
        return self._numbers.get(subject, {}).get(origin, 0)

    def lacking(self, entries: Iterable[Entry]) -> list[Entry]:
        return [each for each in entries if each.number > self.number(each.subject, each.origin)]

    def add(self, entries: Iterable[Entry]) -> None:
        for subject, origin, number in entries:
            if (more := number - self.number(subject, origin)) > 0:
                self.checksum += more * xxhash.xxh3_64_intdigest(subject + origin)
                self._numbers.setdefault(subject, {})[origin] = number

    def store(self, entries: list[Entry]) -> None:
        """Write them to the directory if that can be done. A full disk must stop no deletion."""
        if self._directory is None or not entries:
            return
        try:
            with self._directory.writing() as index:
                for entry in entries:
                    index.note("deletions", self._kind, *entry)
                    index.db.execute(_DELETE_EARLIER, (self._kind, *entry))
        except StoreError as error:
            log.warning("a deletion is counted only until a restart: %s", error)
