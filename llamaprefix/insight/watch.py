"""One warning for each kind of costly miss that keeps coming back."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter

from llamaprefix.diagnosis import Cause
from llamaprefix.report import Report

log = logging.getLogger("llamaprefix.misses")

COSTLY_TOKENS, TIMES = 256, 3
_LONGEST_REST = 31


class Watch:
    """It looks at costly requests only, and ever more seldom while it finds nothing to say."""

    def __init__(self) -> None:
        self._seen: Counter[Cause] = Counter()
        self._rest = self._resting = 0

    def note(self, report: Report) -> None:
        if report.decoded_tokens < COSTLY_TOKENS or not log.isEnabledFor(logging.WARNING):
            return
        if self._resting > 0:
            self._resting -= 1
            return
        with contextlib.suppress(Exception):  # advice is never worth failing a request for
            diagnosis = report.diagnose()
            if diagnosis.lost_tokens < COSTLY_TOKENS or self._seen[diagnosis.cause] >= TIMES:
                self._resting, self._rest = self._rest // 4, min(self._rest + 1, 4 * _LONGEST_REST)
                return
            self._rest = 0
            self._seen[diagnosis.cause] += 1
            if self._seen[diagnosis.cause] == TIMES:
                log.warning(
                    "the prefix cache keeps missing, last time by %d tokens: %s. %s",
                    diagnosis.lost_tokens,
                    diagnosis.because,
                    diagnosis.cure,
                )
