"""What is kept of one request: its metrics, and a line of the log. Neither has prompt text."""

from __future__ import annotations

import itertools
import logging
import time

from llamaprefix.chat.events import Json
from llamaprefix.serve.ops.metrics import Metrics
from llamaprefix.serve.query import Progress, Said, Update
from llamaprefix.serve.tenants import Tenant

request_log = logging.getLogger("llamaprefix.requests")

PROGRESS_SECONDS = 5.0  # between two lines about one prefill
_numbers = itertools.count(1)


class Record:
    """The gate makes one for each POST and each refusal, and closes it. The route adds to it."""

    def __init__(self, metrics: Metrics, path: str) -> None:
        self.tenant = Tenant()
        self._metrics = metrics
        self._title = f"#{next(_numbers)} {path[:60]!a}"
        self._began = self._logged = time.perf_counter()
        self.status: int | None = None
        self._facts: list[str] = []
        self._has_spoken = False

    def note_status(self, status: int) -> None:
        self.status = status
        self._metrics.count(self.tenant, status)

    def note(self, update: Update, *, streams: bool) -> None:
        if isinstance(update, Progress):
            if (now := time.perf_counter()) - self._logged >= PROGRESS_SECONDS:
                self._logged = now
                request_log.info("%s prefill %d/%d", self._title, *update)
        elif streams and not self._has_spoken and isinstance(update, Said):
            self._has_spoken, seconds = True, time.perf_counter() - self._began
            self._metrics.note_first_chunk(self.tenant, seconds)
            self._facts.append(f"first={seconds:.2f}s")

    def note_overflow(self) -> None:
        self._facts.append("too long for --n-ctx")

    def note_usage(self, usage: Json) -> None:
        self._metrics.note_usage(self.tenant, usage)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = f"prompt={usage['prompt_tokens']} cached={cached}"
        self._facts.insert(0, f"{counts} reply={usage['completion_tokens']}")

    def close(self) -> None:
        key = [f"key={self.tenant.id[:8]}"] if self.tenant.id else []
        facts = " ".join([*key, *self._facts, f"total={time.perf_counter() - self._began:.2f}s"])
        request_log.info("%s %s %s", self._title, self.status or "unanswered", facts)
