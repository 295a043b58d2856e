"""What every request passes before its body is read: the key and the limits."""

from __future__ import annotations

import ipaddress
import logging
import math
import re
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamaprefix.serve.http.responses import refused
from llamaprefix.serve.ops.metrics import Metrics
from llamaprefix.serve.ops.record import Record
from llamaprefix.serve.refusal import FAILED, Refusal
from llamaprefix.serve.settings import MAX_BODY, MAX_QUEUE
from llamaprefix.serve.tenants import Tenant, checked, digest_of

log = logging.getLogger("llamaprefix")

_OPEN_PATHS = ("/health", "/openapi.json", "/", "/cache", "/cache/")
_OPERATORS_PATHS = ("/metrics", "/cache/overview")
BODY_SECONDS = 20
GRACE_SECONDS = 300  # for running requests, after a signal to stop


@dataclass(frozen=True, kw_only=True)
class Rules:
    tenants: Mapping[str, Tenant] = field(default_factory=dict, repr=False)  # by a key's digest
    metrics_key: str | None = field(default=None, repr=False)
    max_body: int = MAX_BODY
    max_queue: int = MAX_QUEUE  # requests that are running or waiting
    cors_origins: tuple[str, ...] = ()  # whose pages may call it
    is_local: bool = False  # it listens on loopback only
    share_users: bool = False  # an end user whom a request names gets no namespace

    def __post_init__(self) -> None:
        if self.metrics_key is not None:
            checked(self.metrics_key)


class Gate:
    def __init__(self, app: ASGIApp, rules: Rules, metrics: Metrics) -> None:
        self._app = app
        self._rules = rules
        self._metrics = metrics
        self._operator = digest_of(rules.metrics_key) if rules.metrics_key else None
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers, record = Headers(scope=scope), Record(self._metrics, path)
        try:
            scope["tenant"] = record.tenant = self._identify(headers, path)
            if scope["method"] != "POST":
                return await self._app(scope, receive, send)
            self._check_limits(headers)
        except Refusal as refusal:
            record.note_status(refusal.status)
            record.close()
            return await refused(refusal, path)(scope, receive, send)

        def counting(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.note_status(message["status"])
            return send(message)

        scope["record"] = record
        self._in_flight += 1
        try:
            with self._metrics.in_flight(record.tenant):
                await self._until_disconnect(scope, receive, counting)
        except Exception:
            log.exception("a request failed")
            if record.status is None:
                await refused(FAILED, path)(scope, receive, counting)
        finally:
            self._in_flight -= 1
            record.close()

    def _identify(self, headers: Headers, path: str) -> Tenant:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = key.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests, tenants = list(map(digest_of, keys)), self._rules.tenants  # a client may send both
        if path in _OPERATORS_PATHS and digests[0] == self._operator:
            return Tenant()
        if known := [tenants[digest] for digest in digests if digest in tenants]:
            return known[0]
        if tenants or (path == "/metrics" and self._operator):
            message = "send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise Refusal(401, message, None, "invalid_api_key")
        if self._rules.is_local and path.startswith("/cache/"):
            # A web page can make its own name resolve to loopback, and these routes quote prompts.
            name = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
            if not is_loopback(name):
                raise Refusal(403, "without --api-key, this route answers only as localhost")
        return Tenant()

    def _check_limits(self, headers: Headers) -> None:
        if int(headers.get("content-length", 0)) > self._rules.max_body:
            raise too_large(self._rules)
        if self._in_flight >= self._rules.max_queue:
            message = f"{self._in_flight} requests are running or waiting; try again shortly"
            raise Refusal(429, message, None, "queue_full")

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel the route if the client leaves, which can be heard once the body is read."""
        is_read, deadline = anyio.Event(), anyio.current_time() + BODY_SECONDS

        async def reading() -> Message:
            with anyio.CancelScope(deadline=math.inf if is_read.is_set() else deadline):
                message = await receive()
                if not message.get("more_body"):
                    is_read.set()
                return message
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds")

        async def watch() -> None:
            await is_read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await self._app(scope, reading, send)
            tasks.cancel_scope.cancel()


def is_loopback(host: str) -> bool:
    """No name but localhost counts, since what another resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def too_large(rules: Rules) -> Refusal:
    return Refusal(413, f"the body is larger than {rules.max_body:,} bytes", None, "body_too_large")
