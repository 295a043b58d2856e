"""Shared pins: one copy of a prefix that the requests of every namespace may start from.

A shared pin lies in the tree of a reserved namespace. A request whose prompt starts with the whole
of it follows that tree, and its own tokens are *grafted* on at the pin's end. The first grafted
span is filed under a key that has the namespace in it, so no other namespace can match it. Only
the operator's handle ever adds a span to the reserved namespace.
"""

from __future__ import annotations

from llamaprefix.core.span import Span

SHARED = "\udc00shared"  # half a surrogate pair is in no text, and `with_cache` refuses this one


def graft_key(namespace: str, token: int) -> int:
    return int.from_bytes(b"\1" + namespace.encode(errors="surrogatepass")) << 32 | token


def key_below(shared: Span, token: int, namespace: str, graft: int) -> int:
    """Where `token` is filed under a span of the reserved namespace, for a request of another."""
    return token if shared.end < graft and token in shared.children else graft_key(namespace, token)


def graft_of(tip: Span) -> int:
    """The position at which the path to `tip` enters the namespace of `tip`."""
    shared = (span.end for span in tip.ancestry() if span.namespace != tip.namespace)
    return next(shared, 0)
