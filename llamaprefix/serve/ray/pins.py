"""Keeping the same pins on every replica, those that start later included."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Any

from llamaprefix.chat.events import Json
from llamaprefix.serve.pins import name_of
from llamaprefix.serve.query import Query
from llamaprefix.serve.ray.calls import ask_all, unless_refused
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.service import Action
from llamaprefix.serve.tenants import Tenant

log = logging.getLogger("llamaprefix")

_WELCOME_SECONDS = 5


class ReplicatedPins:
    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas
        self._lock = asyncio.Lock()  # or a forget could overtake a pin on some replicas
        self._welcoming: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Call it in the event loop, as often as is handy."""
        if self._welcoming is None or self._welcoming.done():
            apart = contextvars.Context()  # or Ray would cancel its calls with this request
            self._welcoming = asyncio.create_task(self._keep_welcoming(), context=apart)

    async def change(self, action: Action, tenant: Tenant, request: Query) -> Json:
        """Pin, unpin or forget. It goes on to its end even if the client leaves."""
        replies = await asyncio.shield(self._change(action, tenant, request))
        return max(map(unless_refused, replies), key=lambda reply: list(reply.values()))

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        async def on_every_replica() -> list[Any]:
            async with self._lock:
                return await ask_all(self._replicas, "clear", tenant, salt, must=True)

        replies = list(map(unless_refused, await asyncio.shield(on_every_replica())))
        return {name: max(reply[name] for reply in replies) for name in replies[0]}

    async def _change(self, action: Action, tenant: Tenant, request: Query) -> list[Any]:
        async with self._lock:
            if action != "pin":
                return await ask_all(self._replicas, "act", action, tenant, request, must=True)
            key, boards = (tenant, name_of(request)), await ask_all(self._replicas, "pins")
            replies = await ask_all(self._replicas, "act", action, tenant, request)
            is_new = not any(key in pins for _, pins in boards)
            if is_new and any(isinstance(each, Refusal) for each in replies):
                await ask_all(self._replicas, "act", "unpin", tenant, request)
            return replies

    async def _keep_welcoming(self) -> None:
        while True:
            try:
                async with self._lock:
                    await self._welcome_newcomers()
            except Refusal:
                pass  # no replica is up
            except Exception as error:
                log.warning("pins were not passed on to new replicas: %s", type(error).__name__)
            await asyncio.sleep(_WELCOME_SECONDS)

    async def _welcome_newcomers(self) -> None:
        """They get only what all the others have, so that nothing half forgotten comes back."""
        boards = await ask_all(self._replicas, "pins")
        if any(is_new for is_new, _ in boards):
            first, *rest = [pins for is_new, pins in boards if not is_new] or [{}]
            common = [
                (k[0], request) for k, request in first.items() if all(k in pins for pins in rest)
            ]
            await ask_all(self._replicas, "welcome", common)
