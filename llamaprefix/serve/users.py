"""End users whom a request names. Each gets a namespace, as if the request had a `cache_salt`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import re
import threading
from dataclasses import dataclass

from cachetools import LRUCache

from llamaprefix.report import Report
from llamaprefix.serve.query import Query

log = logging.getLogger("llamaprefix.settings")

_LONGEST_NAME = 250  # a longer one is hashed
_OLD_SESSION = re.compile(r"\A(user_\w+_account_[\w-]*)_session_[\w-]+\Z")
_LEAST_OPENING, _WORTH_SAYING = 256, 4096  # tokens


def salt_of_user(name: object) -> str:
    """The prefix keeps a user from choosing a name that is somebody's `cache_salt`."""
    text = _without_session(name if isinstance(name, str) else json.dumps(name))
    if len(text) > _LONGEST_NAME:
        text = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"user:{text}"


def _without_session(name: str) -> str:
    """Claude Code names the person and the session together, as JSON or in one word."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(name), dict):
            person = {key: value for key, value in fields.items() if key != "session_id"}
            return json.dumps(person, sort_keys=True) if person else name
    return _OLD_SESSION.sub(r"\1", name) if len(name) <= _LONGEST_NAME else name


@dataclass
class _Opening:
    namespace: str  # the last that had to decode it
    repeated: int = 0  # tokens of it that namespaces after the first have decoded


class SharingAdvice:
    """Says once when many namespaces decode one system prompt. It keeps hashes, and no text."""

    def __init__(self) -> None:
        self._openings: LRUCache[bytes, _Opening] = LRUCache(256)
        self._has_spoken = False
        self._lock = threading.Lock()

    def note(self, namespace: str, request: Query, report: Report) -> None:
        is_cold = request.reuse and report.decoded_tokens >= _LEAST_OPENING
        if self._has_spoken or not (is_cold and request.messages):
            return
        rules = [each for each in request.messages[:2] if each["role"] == "system"]
        opening = json.dumps([rules, request.tools]).encode()
        share = len(opening) / len(json.dumps([request.messages, request.tools]))
        missed = int(share * report.prompt_tokens) - report.cached_tokens
        if missed < _LEAST_OPENING:
            return
        with self._lock:
            seen = self._openings.setdefault(hashlib.sha256(opening).digest(), _Opening(namespace))
            if seen.namespace != namespace:
                seen.namespace = namespace
                seen.repeated += missed
            if seen.repeated >= _WORTH_SAYING and not self._has_spoken:
                self._has_spoken = True
                log.warning(
                    "users with namespaces of their own have decoded the same system prompt and "
                    "tools again, about %s tokens so far; --shared-prompt would decode them once",
                    f"{seen.repeated:,}",
                )
