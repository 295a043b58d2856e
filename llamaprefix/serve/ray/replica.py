"""One model in a Ray actor. A refusal travels as a value, since Ray would log it as a crash."""

from __future__ import annotations

import asyncio
import contextlib
import os
from array import array
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve

from llamaprefix.cache.fingerprints import digest
from llamaprefix.chat.events import Json
from llamaprefix.report import Stats
from llamaprefix.serve.ops.activity import Overview
from llamaprefix.serve.query import Query, Update
from llamaprefix.serve.ray.loopback import listen_like_the_node
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.service import Action, LocalService
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant

_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")


class Replica:
    """`routing` is for the router alone."""

    def __init__(self, settings: Settings) -> None:
        listen_like_the_node()
        if not any(ray.get_runtime_context().get_accelerator_ids().values()):
            os.environ |= dict.fromkeys(_VISIBLE_GPUS, "")  # Ray hides none from such an actor
        self._model = settings.load()
        self._service = LocalService(self._model, settings)
        self._name = serve.get_replica_context().replica_id.unique_id
        self._report: dict[str, Any] = {"serial": 0, "held": b""}
        self._is_changed = False
        self._expires = settings.cache.get("ttl") is not None
        self._is_new = True  # it has not been given the others' pins

    async def generate(
        self, tenant: Tenant, request: Query, **routing: object
    ) -> AsyncIterator[Update | Refusal]:
        try:
            async with contextlib.aclosing(self._service.generate(tenant, request)) as replies:
                async for reply in replies:
                    self._is_changed = True
                    yield reply
        except Refusal as refusal:
            yield refusal
        finally:
            self._is_changed = True

    async def act(
        self, action: Action, tenant: Tenant, request: Query, **routing: object
    ) -> Json | Refusal:
        try:
            return await self._service.act(action, tenant, request)
        except Refusal as refusal:
            return refusal
        finally:
            self._is_changed |= action != "lookup"

    async def clear(self, tenant: Tenant, salt: str | None) -> Json | Refusal:
        try:
            return await self._service.clear(tenant, salt)
        except Refusal as refusal:
            return refusal
        finally:
            self._is_changed = True

    async def tokens(self, tenant: Tenant, request: Query) -> list[int] | Refusal:
        try:
            return await self._service.tokens(tenant, request)
        except Refusal as refusal:
            return refusal

    async def pins(self) -> tuple[bool, dict[tuple[Tenant, str], Query]]:
        return self._is_new, await asyncio.to_thread(self._service.pins.held)

    async def welcome(self, pins: list[tuple[Tenant, Query]]) -> None:
        if self._is_new:
            for tenant, request in pins:
                await self.act("pin", tenant, request)
            self._is_new = False

    async def n_ctx(self) -> int:
        return self._model.n_ctx

    async def stats(self) -> tuple[str, Stats | None]:
        return self._name, (await self._service.stats()).get("0")

    async def overview(self, tenant: Tenant, text: bool) -> tuple[str, Overview]:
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
