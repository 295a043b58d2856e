"""Naming state on disk by what it is the state of.

A prompt is cut into *pages* of 256 tokens. A page's hash covers the model, the namespace and
every token before the page. No block crosses a page, so a block is named by its page's hash,
its start, and its *path*: the tokens from the start of the page to the block's end.
"""

from __future__ import annotations

import hashlib
import struct

import numpy as np

from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.core.tokens import NO_TOKENS, Tokens, common_prefix

_TOKEN = np.dtype(">i4")  # big-endian, so that paths sort as their tokens do


def digest(*parts: bytes) -> bytes:
    framed = b"".join(struct.pack(">Q", len(part)) + part for part in parts)
    return hashlib.blake2b(framed, digest_size=16).digest()


def scope_of(model: bytes, namespace: str, pin: Tokens = NO_TOKENS) -> bytes:
    """What a namespace grafts on a shared `pin` is a scope apart, whose positions start there."""
    above = [pin.astype(_TOKEN).tobytes()] if len(pin) else []
    return digest(model, _encoded(namespace), *above)


def name_of(namespace: str) -> bytes:
    """What the index knows a namespace by, under any model."""
    return digest(_encoded(namespace))


def _encoded(namespace: str) -> bytes:
    return namespace.encode(errors="surrogatepass")


def address(page: bytes, start: int, path: bytes) -> bytes:
    """A checkpoint is addressed like a block that starts where it ends."""
    return digest(page, struct.pack(">Q", start), path)


def page_start(position: int) -> int:
    return position - position % BLOCK_TOKENS


def tokens_of(path: bytes) -> Tokens:
    return np.frombuffer(path, _TOKEN).astype(np.int32)


def tokens_after(position: int, path: bytes) -> tuple[int, ...]:
    """Of a path in the page of `position - 1`."""
    return tuple(tokens_of(path)[position - page_start(position - 1) :].tolist())


class Pages:
    """One prompt in one scope, as the index sees it. `end` always means the page of `end - 1`."""

    def __init__(self, scope: bytes, tokens: Tokens) -> None:
        self.scope = scope
        self.tokens = tokens
        self._hashes = [scope]
        for end in range(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS):
            self._hashes.append(digest(self._hashes[-1], self.path(end)))

    def page(self, end: int) -> bytes:
        return self._hashes[(end - 1) // BLOCK_TOKENS]

    def path(self, end: int) -> bytes:
        return self.tokens[page_start(end - 1) : end].astype(_TOKEN).tobytes()

    def agreement(self, end: int, path: bytes) -> int:
        """The position up to which `path`, in the page of `end`, is this prompt."""
        first = page_start(end - 1)
        return first + common_prefix(np.frombuffer(path, _TOKEN), self.tokens[first:])
