"""A model's files: their hash, which is remembered by their identity, and whether they change."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import weakref
from pathlib import Path

import xxhash

from llamaprefix import forking
from llamaprefix.errors import StoreError
from llamaprefix.store.addresses import digest
from llamaprefix.store.directory import Directory

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ALWAYS_HASHED = 64 * 1024**2  # a small file can be rewritten within one tick of its clock


class WeightFiles:
    """The files that a model is loaded from. Make it before they are loaded.

    llama.cpp maps the weights, so writing over their file changes the running model, while putting
    another file in its place does not. To tell the two apart, this keeps them open.
    """

    def __init__(self, model_path: str, adapter_path: str | None) -> None:
        self.are_as_hashed = True
        files = [parts_of(path) for path in (model_path, adapter_path) if path]
        self._identities = [{part: _identity(part) for part in parts} for parts in files]
        self._open = [os.open(part, os.O_RDONLY) for parts in files[:1] for part in parts]
        weakref.finalize(self, _close, self._open).atexit = False  # the disk is flushed at exit
        self._stats = list(map(os.fstat, self._open))
        self._hashed: list[bytes] = []
        self._hashing = forking.fork_safe_lock()

    def digests(self, directory: Directory) -> tuple[bytes, ...]:
        """Of the weights, and of any adapter. Call it once they are loaded."""
        hashed = [_hash_all(directory, each) for each in self._identities]
        self._hashed = hashed[0]
        return tuple(digest(*each) for each in hashed)

    def close(self) -> None:
        _close(self._open)

    def have_changed(self) -> bool:
        """Whether the weights may have been written to, since loading or `note_change`."""
        with contextlib.suppress(OSError):  # a network file system has let a deleted file go
            return any(map(_may_differ, self._stats, map(os.fstat, self._open)))
        return False

    def note_change(self) -> None:
        self.are_as_hashed = False
        self._stats = list(map(os.fstat, self._open))

    def rehash(self) -> bool:
        """Set and return `are_as_hashed`: the files may only have been touched, or put back."""
        with self._hashing, contextlib.suppress(OSError):
            stats = self._stats
            is_same = list(map(_hash_open, self._open)) == self._hashed
            self.are_as_hashed = is_same and stats is self._stats and not self.have_changed()
        return self.are_as_hashed


def _hash_open(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def parts_of(path: str) -> list[Path]:
    """That file, and the others of a split model."""
    parts = [Path(path)]
    if split := _SPLIT.fullmatch(path):
        stem, count = split.groups()
        parts += (Path(f"{stem}-{n:05}-of-{count}.gguf") for n in range(2, int(count) + 1))
    return [part.absolute() for part in parts if part.is_file() and os.access(part, os.R_OK)]


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _may_differ(old: os.stat_result, new: os.stat_result) -> bool:
    """A link that is added or removed, as when the file is replaced, moves its ctime too."""
    is_touched = old.st_ctime_ns != new.st_ctime_ns and old.st_nlink == new.st_nlink
    return is_touched or (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns)


def _hash_all(directory: Directory, loaded: dict[Path, str]) -> list[bytes]:
    digests = [_hash(directory, path, identity) for path, identity in loaded.items()]
    for path, identity in loaded.items():
        if _identity(path) != identity:
            raise StoreError(f"{path} changed while it was being loaded; load it again")
    return digests


def _identity(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_dev}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _hash(directory: Directory, path: Path, identity: str) -> bytes:
    remember = path.stat().st_size > _ALWAYS_HASHED
    with contextlib.suppress(StoreError), directory.reading() as index:
        known = index.scalar("SELECT digest FROM weights WHERE identity = ?", identity)
        if remember and isinstance(known, bytes):
            return known
    with path.open("rb") as file:
        hashed = _hash_open(file.fileno())
    if remember and _identity(path) == identity:
        with contextlib.suppress(StoreError), directory.writing() as index:
            index.db.execute("INSERT OR REPLACE INTO weights VALUES (?, ?)", (identity, hashed))
    return hashed
