"""Hashes of a prompt's prefixes, and of those that a cache holds. Every process gets the same."""

from __future__ import annotations

import xxhash

from llamaprefix.cache.executor import Executor
from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.routing import STRIDE, Route
from llamaprefix.core.sharing import SHARED
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens

MOST_PRINTS = 2**15  # in a digest, which then stands for two million tokens
_STRIDE_BYTES = 4 * STRIDE


def route_of(namespace: str, tokens: Tokens) -> Route:
    return Route(_chain(_seed(namespace), tokens.astype("<i4").tobytes()), len(tokens))


def digest(manager: KVCacheManager) -> frozenset[int]:
    """Of what is in the engine or RAM. If that is too much, of what was used last."""
    states: dict[Span | None, tuple[int, bytes]] = {}  # the last hash, and the bytes after it
    prints: list[int] = []
    for span, parent, tokens in manager.read(lambda: _latest_spans(manager.executor)):
        last, rest = states[parent] if parent in states else (_seed(span.namespace), b"")
        text = rest + tokens.astype("<i4").tobytes()
        prints += (chain := _chain(last, text))
        states[span] = chain[-1] if chain else last, text[len(chain) * _STRIDE_BYTES :]
        if len(prints) >= MOST_PRINTS:
            break
    return frozenset(prints[:MOST_PRINTS])


def _latest_spans(executor: Executor) -> list[tuple[Span, Span | None, Tokens]]:
    """Parents come first, since each request that uses a span uses its parent.

    A graft comes with the tokens of the shared pin above it.
    """
    own = (span for span in executor.tree.spans() if not span.private and span.namespace != SHARED)
    return [
        (s, s.parent, s.path_tokens() if s.parent and s.parent.namespace == SHARED else s.tokens)
        for s in sorted(own, key=lambda span: -span.used)
    ]


def _seed(namespace: str) -> int:
    return xxhash.xxh3_64_intdigest(namespace.encode(errors="surrogatepass"))


def _chain(last: int, text: bytes) -> list[int]:
    ends = range(_STRIDE_BYTES, len(text) + 1, _STRIDE_BYTES)
    return [last := xxhash.xxh3_64_intdigest(text[end - _STRIDE_BYTES : end], last) for end in ends]
