"""One model in a Ray actor. A refusal travels as a value, since Ray would log it as a crash."""

from __future__ import annotations

import asyncio
import contextlib
import os
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import ray
from ray import serve

from llamaprefix.cache.fingerprints import digest
from llamaprefix.chat.events import Json
from llamaprefix.errors import EngineError
from llamaprefix.model.tuning import Share
from llamaprefix.report import Stats
from llamaprefix.serve.ops.activity import Overview
from llamaprefix.serve.query import Query, Update
from llamaprefix.serve.ray.deletions import DoneDeletions
from llamaprefix.serve.ray.loopback import listen_like_the_node
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.service import Action, LocalService
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant
from llamaprefix.store.ledger import Entry

_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")


class Replica:
    """Each call that reads the cache brings the deletions `owed`. `routing` is the router's."""

    def __init__(self, settings: Settings) -> None:
        listen_like_the_node()
        context: Any = ray.get_runtime_context()
        if not any(context.get_accelerator_ids().values()):
            os.environ |= dict.fromkeys(_VISIBLE_GPUS, "")  # Ray hides none from such an actor
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        (node,) = (each for each in nodes if each["NodeID"] == context.get_node_id())
        share = share_of(context.get_assigned_resources(), node["Resources"], settings.replicas)
        self._model = settings.load(share)
        self._service = LocalService(self._model, settings)
        self._deletions = DoneDeletions(self._model)
        self._name = serve.get_replica_context().replica_id.unique_id
        self._report: dict[str, Any] = {"serial": 0, "held": b""}
        self._is_changed = False
        self._expires = settings.cache.get("ttl") is not None
        self._is_new = True  # it has not been given the others' pins

    async def generate(
        self, tenant: Tenant, request: Query, owed: list[Entry], **routing: object
    ) -> AsyncIterator[Update | Refusal]:
        try:
            await self._deletions.catch_up(owed)
            async with contextlib.aclosing(self._service.generate(tenant, request)) as replies:
                async for reply in replies:
                    self._is_changed = True
                    yield reply
        except Refusal as refusal:
            yield refusal
        finally:
            self._is_changed = True

    async def act(
        self, action: Action, tenant: Tenant, request: Query, owed: list[Entry], **routing: object
    ) -> Json | Refusal:
        try:
            await self._deletions.catch_up(owed)
            return await self._service.act(action, tenant, request)
        except Refusal as refusal:
            return refusal
        finally:
            self._is_changed |= action != "lookup"

    async def forget(
        self, tenant: Tenant, chat: Query, owed: list[Entry], entry: Entry
    ) -> Json | Refusal:
        return await self._delete(partial(self._service.act, "forget", tenant, chat), owed, entry)

    async def clear(
        self, tenant: Tenant, salt: str | None, owed: list[Entry], entry: Entry
    ) -> Json | Refusal:
        return await self._delete(partial(self._service.clear, tenant, salt), owed, entry)

    async def _delete(
        self, delete: Callable[[], Awaitable[Json]], owed: list[Entry], entry: Entry
    ) -> Json | Refusal:
        """Unless the fault is ours, even a refused deletion leaves nothing to catch up with."""
        reply: Json | Refusal
        try:
            await self._deletions.catch_up(owed)
            reply = await delete()
        except Refusal as refusal:
            reply = refusal
        self._is_changed = True
        if not (isinstance(reply, Refusal) and reply.status >= 500):
            await self._deletions.note([entry])
        return reply

    async def deletions_checksum(self) -> int:
        return self._deletions.ledger.checksum

    async def deletions(self, owed: list[Entry]) -> list[Entry] | Refusal:
        try:
            await self._deletions.catch_up(owed)
        except Refusal as refusal:
            return refusal
        self._is_changed = True
        return self._deletions.ledger.entries()

    async def tokens(self, tenant: Tenant, request: Query) -> list[int] | Refusal:
        try:
            return await self._service.tokens(tenant, request)
        except Refusal as refusal:
            return refusal

    async def pins(self) -> tuple[bool, dict[tuple[Tenant, str], Query]]:
        return self._is_new, await asyncio.to_thread(self._service.pins.held)

    async def welcome(self, pins: list[tuple[Tenant, Query]], owed: list[Entry]) -> None:
        if self._is_new:
            for tenant, request in pins:
                await self.act("pin", tenant, request, owed)
            self._is_new = False

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._model.failure:
            raise EngineError(self._model.failure)

    async def settings(self) -> str:
        return str(self._model.settings)

    async def n_ctx(self) -> int:
        return self._model.n_ctx

    async def stats(self) -> tuple[str, Stats | None]:
        return self._name, (await self._service.stats()).get("0")

    async def overview(self, tenant: Tenant, text: bool, owed: list[Entry]) -> tuple[str, Overview]:
        with contextlib.suppress(Refusal):  # it shows only memory, which is cleared first
            await self._deletions.catch_up(owed)
        return self._name, (await self._service.overviews(tenant, text=text))["0"]

    async def record_routing_stats(self) -> dict[str, Any]:
        """Ray passes a report on only if it differs from the last."""
        if (self._is_changed or self._expires) and self._model.is_cached:
            was_used, self._is_changed = self._is_changed, False
            held = await asyncio.to_thread(digest, self._model.manager)
            if (prints := array("Q", sorted(held)).tobytes()) != self._report["held"] or was_used:
                self._report = {"serial": self._report["serial"] + 1, "held": prints}
        return self._report

    def __del__(self) -> None:
        """Ray calls it once the running requests have ended. Closing flushes to disk."""
        if hasattr(self, "_model"):
            self._model.close()


def share_of(own: Mapping[str, float], node: Mapping[str, float], replicas: int) -> Share:
    """By what Ray has reserved for a replica. Ray doesn't count a Mac's GPU, which all then use."""
    fitting = (int(node[each] / own[each] + 1e-6) for each in ("CPU", "GPU") if own.get(each))
    neighbours = max(1, min([replicas, *fitting]))
    return Share(neighbours, min(1.0, own.get("GPU") or 1 / neighbours))
