"""What the cache did for each tenant in the last minutes. It keeps counts, and no text."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Report, Stats
from llamaprefix.serve.tenants import Tenant

MINUTES = 15
_LEAST_DECODED = 32  # tokens; fewer are not diagnosed, and say little of the speed of a prefill
_FADE = 0.99  # of the measured speed, with each prefill
_DIAGNOSING_SHARE, _MOST_CREDIT = 0.005, 0.25  # of the time in prefills; seconds


@dataclass
class Counts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    saved_seconds: float = 0.0
    costly: int = 0  # requests that decoded enough to be worth a diagnosis
    diagnosed: int = 0
    lost_tokens: Counter[Diagnosis] = field(default_factory=Counter)  # by cause and budget alone

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    @classmethod
    def total(cls, many: Iterable[Counts]) -> Counts:
        total = cls()
        for each in many:
            for name, value in vars(each).items():
                setattr(total, name, getattr(total, name) + value)
        return total


@dataclass(frozen=True)
class Overview:
    """One replica's part of the page."""

    minutes: list[Counts]  # the present one last
    picture: Picture
    stats: Stats | None = None  # None if the model runs uncached
    running: int = 0
    waiting: int = 0


class Activity:
    """Any thread may call it. The time saved is what the reused tokens would take to decode."""

    def __init__(self) -> None:
        self._minutes: dict[int, dict[Tenant, Counts]] = {}
        self._decoded = self._seconds = 0.0
        self._credit = _MOST_CREDIT
        self._lock = threading.Lock()

    def note(self, tenant: Tenant, report: Report) -> None:
        counts = Counts(1, report.prompt_tokens, report.cached_tokens)
        is_long = report.decoded_tokens >= _LEAST_DECODED
        if is_long:
            counts.costly = 1
            self._credit = min(
                _MOST_CREDIT, self._credit + _DIAGNOSING_SHARE * report.decode_seconds
            )
            if self._credit > 0:  # under load only some are, so that it never slows the server
                counts.diagnosed = 1
                counts.lost_tokens = self._diagnose(report)
        with self._lock:
            if is_long or not self._decoded:
                self._decoded = _FADE * self._decoded + report.decoded_tokens
                self._seconds = _FADE * self._seconds + report.decode_seconds
            would_take = report.cached_tokens * self._seconds / max(1, self._decoded)
            counts.saved_seconds = max(0.0, would_take - report.restore_seconds)
            now = _minute()
            self._minutes = {at: each for at, each in self._minutes.items() if at > now - MINUTES}
            minute = self._minutes.setdefault(now, {})
            minute[tenant] = Counts.total([minute.get(tenant, Counts()), counts])

    def of(self, tenant: Tenant) -> list[Counts]:
        """By minute. The tenant without a name sees everybody's."""
        with self._lock:
            now = _minute()
            minutes = (self._minutes.get(at, {}) for at in range(now - MINUTES + 1, now + 1))
            return [
                Counts.total(
                    counts for whose, counts in each.items() if tenant.id in ("", whose.id)
                )
                for each in minutes
            ]

    def _diagnose(self, report: Report) -> Counter[Diagnosis]:
        lost: Counter[Diagnosis] = Counter()
        started = time.thread_time()
        with contextlib.suppress(Exception):  # advice is never worth failing a request for
            if (found := report.diagnose()).cause is not Cause.NONE:
                lost[Diagnosis(cause=found.cause, budget=found.budget)] = found.lost_tokens
        self._credit -= time.thread_time() - started
        return lost


def _minute() -> int:
    return int(time.monotonic() // 60)
