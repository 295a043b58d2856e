"""The pins that clients hold. Together they get half of RAM, in equal shares."""

from __future__ import annotations

import threading

from llamaprefix.runtime.cache import Pin
from llamaprefix.serve.refusal import Refusal

MOST_PINS = 32  # for each API key


class PinBoard:
    def __init__(self, ram_bytes: int, tenants: int) -> None:
        self._share = ram_bytes // 2 // max(1, tenants)
        self._pins: dict[str, dict[str, Pin]] = {}
        self._lock = threading.Lock()

    def keep(self, tenant: str, name: str, pin: Pin, field: str) -> None:
        with self._lock:
            held = {key: p for key, p in self._pins.get(tenant, {}).items() if p._saved_bytes()}
            pins = held | {name: pin}
            if len(pins) > MOST_PINS or sum(p._saved_bytes() for p in pins.values()) > self._share:
                pin.release()
                limit = f"{MOST_PINS} prefixes and {self._share:,} bytes"
                raise Refusal(409, f"a client may pin {limit}; unpin one, or raise --ram", field)
            if name in held:
                held[name].release()
            self._pins[tenant] = pins

    def release(self, tenant: str, name: str) -> bool:
        with self._lock:
            if (pin := self._pins.get(tenant, {}).pop(name, None)) is None:
                return False
            was_held = pin._saved_bytes() > 0
            pin.release()
            return was_held
