"""Deleting from a store by whose state it is, or by its age. It needs no model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from llamaprefix.store import cutting, unnoted
from llamaprefix.store.addresses import name_of
from llamaprefix.store.directory import WRITE_SECONDS, Directory
from llamaprefix.store.index import Index, Row


def owner_of(namespace: str) -> str:
    """The server's namespaces are a tenant, a slash and a salt."""
    return namespace.partition("/")[0]


def scopes_of(index: Index, namespace: str) -> dict[bytes, int]:
    """The namespace's scopes under every model that has objects, each with its graft."""
    plain = dict.fromkeys(unnoted.possible_scopes(index, namespace), 0)
    noted = index.notes("scopes", "namespace = ?", name_of(namespace))
    return plain | {scope: graft if type(graft) is int else 0 for scope, _, _, graft in noted}


def delete_scopes(directory: Directory, index: Index, scopes: Iterable[bytes]) -> int:
    """Returns the tokens deleted."""
    rows = [row for scope in scopes for row in index.rows("scope = ?", scope)]
    return sum(row.end - row.start for row in directory.delete(index, rows))


def clear_namespace(directory: Directory, namespace: str) -> int:
    """Returns the tokens deleted."""
    with directory.writing() as index:
        removed = delete_scopes(directory, index, scopes_of(index, namespace))
    directory.scrub()
    return removed


def clear_tenant(directory: Directory, tenant: str) -> tuple[int, int]:
    """Delete all its salts. Returns the tokens, and how many scopes are left of unknown owners."""
    with directory.writing() as index:
        noted = (row[0] for row in index.notes("scopes", "owner = ?", name_of(tenant)))
        removed = delete_scopes(directory, index, {*noted, *scopes_of(index, f"{tenant}/")})
        unknown = len(unnoted.unowned(index))
    directory.scrub()
    return removed, unknown


def clear_by_name(directory: Directory, is_deleted: Callable[[bytes, bytes], bool]) -> None:
    """It is given the hashes of a scope's namespace and owner. A scope without them goes too."""
    with directory.writing() as index:
        notes = index.notes("scopes")
        named = {scope for scope, namespace, owner, _ in notes if is_deleted(namespace, owner)}
        delete_scopes(directory, index, named | unnoted.unowned(index))
    directory.scrub()


def clock_offset() -> float:
    """It falls when the wall clock, which dates a store's state, is set back."""
    return time.time_ns() / 1e9 - time.monotonic()


def expire(
    directory: Directory, ttl: float, patience: float = WRITE_SECONDS, set_back: float = 0
) -> None:
    """Delete what no model has used for `ttl` seconds.

    `set_back` is by how many seconds the clock is known to have been set back since the last call.
    """
    with directory.reading() as index:
        now = time.time_ns()
        oldest = max(0, now - int(ttl * 1e9))
        is_due = index.rows("used < ? OR used > ? LIMIT 1", oldest, now)
        if not (is_due or set_back or index.tails_used_before(oldest)):
            return
    with directory.writing(patience) as index:
        is_first = set_back and index.is_new_clock(clock_offset())  # of the processes that saw it
        index.redate(time.time_ns(), int(set_back * 1e9) if is_first else 0)
        directory.delete(index, index.rows("used < ?", oldest))
        cuts = {row: _last_fork(index, row) for row in index.tails_used_before(oldest)}
        cutting.delete_whole(directory, index, cuts)
    cutting.shorten_the_rest(directory, cuts, patience)
    directory.scrub(patience)


def _last_fork(index: Index, row: Row) -> int:
    return max((child.start for child in index.rows("parent = ?", row.id)), default=row.start)
