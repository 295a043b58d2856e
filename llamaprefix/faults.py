"""Telling of a fault in a speed-up, which no request is failed for."""

import logging
import threading

from cachetools import TTLCache, cached


@cached(TTLCache(maxsize=16, ttl=60), lock=threading.RLock())
def log_fault(speed_up: str) -> None:
    """Log the exception that is being handled, at most once a minute for each speed-up."""
    logging.getLogger("llamaprefix").exception("%s failed; requests go on without it", speed_up)
