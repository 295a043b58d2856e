"""Making a deletion reach every replica and every host's disk, even one that was away.

The routes number each deletion, and every call tells its replica the numbers for its namespace. A
replica that lacks one clears that namespace before it goes on: the text to forget is kept nowhere.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from llamaprefix.errors import StoreError
from llamaprefix.model.model import Model
from llamaprefix.serve.ray.calls import ask_all
from llamaprefix.serve.refusal import refusing
from llamaprefix.store.directory import Directory
from llamaprefix.store.ledger import Entry, Ledger, subjects_of

log = logging.getLogger("llamaprefix")


class OrderedDeletions:
    """The routes' ledger. It is kept on their own host too, and learns from the replicas'."""

    def __init__(self, replicas: Any, directory: str | os.PathLike[str] | None) -> None:
        self._replicas = replicas
        try:
            self._ledger = Ledger("ordered", None if directory is None else Directory(directory))
        except StoreError as error:  # only the replicas' hosts need have that path
            log.warning("deletions are counted only on the replicas' hosts: %s", error)
            self._ledger = Ledger("ordered", None)
        self._origin = os.urandom(8)
        self._has_exchanged = False

    async def owed(self, namespace: str | None) -> list[Entry]:
        """What a replica must have done before it serves that namespace, or with None any."""
        if not self._has_exchanged:  # an earlier server may have run on another host
            await self.exchange()
        return self._ledger.entries(None if namespace is None else subjects_of(namespace))

    @contextlib.asynccontextmanager
    async def ordering(self, subject: bytes) -> AsyncIterator[Entry]:
        """Send the deletion inside, one at a time.

        It is owed only afterwards, or a request that overtook it would clear the whole namespace.
        """
        entry = Entry(subject, self._origin, self._ledger.number(subject, self._origin) + 1)
        await asyncio.to_thread(self._ledger.store, [entry])
        try:
            yield entry
        finally:
            self._ledger.add([entry])

    async def exchange(self) -> None:
        """Have every replica catch up with all, and learn what they have done."""
        checksums = await ask_all(self._replicas, "deletions_checksum")
        if set(checksums) != {self._ledger.checksum}:
            for done in await ask_all(self._replicas, "deletions", self._ledger.entries()):
                news = self._ledger.lacking(done if isinstance(done, list) else ())
                self._ledger.add(news)
                await asyncio.to_thread(self._ledger.store, news)
        self._has_exchanged = True


class DoneDeletions:
    """A replica's ledger. It starts from what its host's directory has had done."""

    def __init__(self, model: Model) -> None:
        writer = model.manager.writer
        self.ledger = Ledger("done", writer.disk.directory if writer else None)
        self._model = model
        self._lock = asyncio.Lock()

    async def catch_up(self, owed: Sequence[Entry]) -> None:
        """If the disk can't be cleared, it raises a `Refusal`, and nothing may be served."""
        if self.ledger.lacking(owed):
            async with self._lock:
                if missed := self.ledger.lacking(owed):
                    subjects = {entry.subject for entry in missed}
                    with refusing("cache_salt"):
                        await asyncio.to_thread(self._model.clear_subjects, subjects)
                    await self.note(missed)

    async def note(self, entries: list[Entry]) -> None:
        await asyncio.to_thread(self.ledger.store, entries)
        self.ledger.add(entries)
