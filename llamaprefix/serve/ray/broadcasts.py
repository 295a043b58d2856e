"""Pins and deletions, which every replica must get, those that start later included."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Any

from llamaprefix.chat.events import Json
from llamaprefix.serve.pins import name_of
from llamaprefix.serve.query import Query
from llamaprefix.serve.ray.calls import ask_all, unless_refused
from llamaprefix.serve.ray.deletions import OrderedDeletions
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.service import Action
from llamaprefix.serve.tenants import Tenant
from llamaprefix.store.ledger import subjects_of

log = logging.getLogger("llamaprefix")

_WELCOME_SECONDS = 5


class Broadcasts:
    def __init__(self, replicas: Any, deletions: OrderedDeletions) -> None:
        self._replicas = replicas
        self._deletions = deletions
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
        of_namespace, of_tenant = subjects_of(namespace := tenant.namespace(salt))
        subject = of_tenant if salt is None else of_namespace
        clearing = self._delete(namespace, subject, "clear", tenant, salt)
        replies = list(map(unless_refused, await asyncio.shield(clearing)))
        return {name: max(reply[name] for reply in replies) for name in replies[0]}

    async def _delete(self, namespace: str, subject: bytes, method: str, *args: Any) -> list[Any]:
        """`subject` is what a replica that misses this call will have to clear."""
        async with self._lock:
            owed = await self._deletions.owed(namespace)
            async with self._deletions.ordering(subject) as entry:
                return await ask_all(self._replicas, method, *args, owed, entry, must=True)

    async def _change(self, action: Action, tenant: Tenant, request: Query) -> list[Any]:
        namespace = tenant.namespace(request.salt)
        if action == "forget":
            of_namespace, _ = subjects_of(namespace)
            return await self._delete(namespace, of_namespace, "forget", tenant, request)
        async with self._lock:
            call = tenant, request, await self._deletions.owed(namespace)
            if action == "unpin":
                return await ask_all(self._replicas, "act", action, *call, must=True)
            key, boards = (tenant, name_of(request)), await ask_all(self._replicas, "pins")
            replies = await ask_all(self._replicas, "act", action, *call)
            is_new = not any(key in pins for _, pins in boards)
            if is_new and any(isinstance(each, Refusal) for each in replies):
                await ask_all(self._replicas, "act", "unpin", *call)
            return replies

    async def _keep_welcoming(self) -> None:
        while True:
            try:
                async with self._lock:
                    await self._deletions.exchange()
                    await self._welcome_newcomers()
            except Refusal:
                pass  # no replica is up
            except Exception as error:
                log.warning("new replicas were not brought up to date: %s", type(error).__name__)
            await asyncio.sleep(_WELCOME_SECONDS)

    async def _welcome_newcomers(self) -> None:
        """They get only what all the others have, so that nothing half forgotten comes back."""
        boards = await ask_all(self._replicas, "pins")
        if any(is_new for is_new, _ in boards):
            first, *rest = [pins for is_new, pins in boards if not is_new] or [{}]
            common = [
                (k[0], request) for k, request in first.items() if all(k in pins for pins in rest)
            ]
            await ask_all(self._replicas, "welcome", common, await self._deletions.owed(None))
