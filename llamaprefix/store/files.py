"""The files that hold blocks and checkpoints: a magic number, a checksum, and the state."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from llamaprefix.core.span import Blob
from llamaprefix.errors import StateError, StoreError

_MAGIC = b"LLPFX\x00\x00\x01"
HEADER_BYTES = len(_MAGIC) + 16
_NAME = re.compile(r"[0-9a-f]{32}\.state")
_IN_USE, _READER_SECONDS = 32, 5  # Windows' ERROR_SHARING_VIOLATION
_LOST = (FileNotFoundError, IsADirectoryError, NotADirectoryError)  # other faults may pass


def private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for files that only their owner may read: they reveal prompts."""
    return os.open(path, flags, 0o600)


def _header(address: bytes, blob: Blob) -> bytes:
    checksum = xxhash.xxh3_128(address)  # a sound file under another's name must fail too
    checksum.update(blob.data)
    return _MAGIC + checksum.digest()


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, address: bytes) -> Path:
        name = address.hex()
        return self._folder / name[:2] / f"{name}.state"

    def write(self, address: bytes, blob: Blob) -> None:
        path = self.path(address)
        path.parent.mkdir(0o700, exist_ok=True)
        with open(path, "wb", opener=private) as file:
            file.write(_header(address, blob))
            file.write(blob.data)

    def read(self, address: bytes) -> Blob:
        """No byte is returned that the checksum has not vouched for."""
        path = self.path(address)
        try:
            content = np.fromfile(path, np.uint8)
        except OSError as error:
            is_lost = isinstance(error, _LOST) or error.errno == errno.EIO
            message = f"{path} can't be read: {error.strerror}"
            raise (StateError if is_lost else StoreError)(message) from error
        blob = content[HEADER_BYTES:]
        if content[:HEADER_BYTES].tobytes() != _header(address, blob):
            raise StateError(f"{path} is damaged")
        return blob

    def delete(self, address: bytes) -> None:
        """Windows refuses while any process has the file open, so a reader is waited for."""
        deadline = time.monotonic() + _READER_SECONDS
        while True:
            try:
                return self.path(address).unlink(missing_ok=True)
            except PermissionError as error:
                if getattr(error, "winerror", 0) != _IN_USE or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)

    def addresses(self) -> Iterator[bytes]:
        """Of the files that are ours by their name and place."""
        for path in self._folder.glob("??/*.state"):
            if _NAME.fullmatch(path.name) and path.parent.name == path.name[:2]:
                yield bytes.fromhex(path.stem)
