"""Who a request is from, and which namespaces are theirs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from llamaprefix.errors import ConfigError

_NAMED = re.compile(r"([\w.-]{1,64})=(.+)", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Tenant:
    """The holder of one or more API keys, or everybody on a server without keys."""

    id: str = ""

    def namespace(self, salt: str | None) -> str:
        return f"{self.id}/{salt or ''}" if self.id else salt or ""

    def salt(self, namespace: str) -> str | None:
        """None if the namespace is another's."""
        own = self.namespace("")
        return namespace.removeprefix(own) if namespace.startswith(own) else None


def digest_of(key: str) -> str:
    """Keys are compared by digest, so the time that it takes says nothing about them."""
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def tenants_by_digest(api_keys: Iterable[str], named: Iterable[str]) -> dict[str, Tenant]:
    """A plain key is a tenant by the name of its digest. Each of `named` is `NAME=KEY`."""
    tenants = {digest_of(checked(key)): Tenant(digest_of(key)) for key in api_keys}
    for each in named:
        if (found := _NAMED.fullmatch(each)) is None:
            raise ConfigError("a tenant must be NAME=KEY, with letters, digits or _.- in its name")
        name, key = found.groups()
        if tenants.setdefault(digest_of(checked(key)), Tenant(name)).id != name:
            raise ConfigError(f"the key of the tenant {name} is also another's")
    return tenants


def checked(key: str) -> str:
    if not (key and all("!" <= char <= "~" for char in key)):
        raise ConfigError("a key must be printable ASCII, not empty and without spaces")
    return key
