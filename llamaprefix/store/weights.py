"""Hashing a model's files once, and remembering the result by the files' identity."""

from __future__ import annotations

import contextlib
import hashlib
import re
from pathlib import Path

import xxhash

from llamaprefix.errors import StoreError
from llamaprefix.store.directory import Directory

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ALWAYS_HASHED = 64 * 1024**2  # a small file can be rewritten within one tick of its clock


def identities(path: str) -> dict[Path, str]:
    """Of every part of a GGUF file. Take them before it is loaded."""
    parts = [Path(path)]
    if split := _SPLIT.fullmatch(path):
        stem, count = split.groups()
        parts += (Path(f"{stem}-{n:05}-of-{count}.gguf") for n in range(2, int(count) + 1))
    return {part: _identity(part) for part in parts if part.exists()}


def hash_files(directory: Directory, loaded: dict[Path, str]) -> list[bytes]:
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
        digest = hashlib.file_digest(file, xxhash.xxh3_128).digest()
    if remember and _identity(path) == identity:
        with contextlib.suppress(StoreError), directory.writing() as index:
            index.db.execute("INSERT OR REPLACE INTO weights VALUES (?, ?)", (identity, digest))
    return digest
