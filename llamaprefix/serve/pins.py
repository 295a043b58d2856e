"""The pins that clients hold. Together they get half of RAM, in equal shares."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from llamaprefix.model.prefix_cache import Pin
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import Refusal

MOST_PINS = 32  # for each API key
T = TypeVar("T", bound=Hashable)


class PinBoard(Generic[T]):
    """`T` is what tells clients apart."""

    def __init__(self, ram_bytes: int, tenants: int) -> None:
        self._share = ram_bytes // 2 // max(1, tenants)
        self._pins: dict[tuple[T, str], tuple[Pin, Query]] = {}
        self._lock = threading.RLock()

    def held(self) -> dict[tuple[T, str], Query]:
        """Forgetting a prefix ends its pin."""
        with self._lock:
            self._pins = {key: each for key, each in self._pins.items() if each[0].saved_bytes()}
            return {key: request for key, (_, request) in self._pins.items()}

    def keep(self, tenant: T, request: Query, pin: Pin) -> None:
        with self._lock:
            key = tenant, name_of(request)
            pins = [pin, *(self._pins[k][0] for k in self.held() if k[0] == tenant and k != key)]
            if len(pins) > MOST_PINS or sum(each.saved_bytes() for each in pins) > self._share:
                pin.release()
                limit = f"a client may pin {MOST_PINS} prefixes and {self._share:,} bytes"
                raise Refusal(409, f"{limit}; unpin one, or raise --ram", request.prompt_field)
            if key in self._pins:
                self._pins[key][0].release()
            self._pins[key] = pin, request

    def release(self, tenant: T, request: Query) -> bool:
        with self._lock:
            if is_held := (key := (tenant, name_of(request))) in self.held():
                self._pins.pop(key)[0].release()
            return is_held


def name_of(request: Query) -> str:
    kwargs = dict(request.options.template_kwargs)
    facts = [request.salt or "", request.prompt_of(0), request.tools, kwargs]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
