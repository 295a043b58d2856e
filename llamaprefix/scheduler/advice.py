"""One warning for each setting that keeps requests waiting."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto

log = logging.getLogger("llamaprefix.settings")

COSTLY_SECONDS = 30.0  # of waiting, over all requests


class Limit(Enum):
    """What kept a request out of the batch."""

    PARALLEL = auto()
    ATTENTION = auto()
    POOL = auto()


class Advice:
    """Adds up the waiting for each limit. It says nothing of one that has no cure."""

    def __init__(self, cures: Mapping[Limit, str]) -> None:
        self._cures = dict(cures)
        self._waited: defaultdict[Limit, float] = defaultdict(float)

    def note(self, limit: Limit, seconds: float) -> None:
        self._waited[limit] += seconds
        if self._waited[limit] >= COSTLY_SECONDS and (cure := self._cures.pop(limit, None)):
            log.warning("requests have waited %.0f s for each other; %s", self._waited[limit], cure)
