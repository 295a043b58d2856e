"""The routes' view of many replicas."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from llamaprefix.cache.fingerprints import route_of
from llamaprefix.core.routing import Route
from llamaprefix.dropin.vocabulary import Vocabulary
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Stats
from llamaprefix.serve.bodies import Generation, Prompted
from llamaprefix.serve.ray.calls import GONE, ask_all, unless_refused
from llamaprefix.serve.ray.pins import SharedPins
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.replies import refusing
from llamaprefix.serve.service import Action, Tenant
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tool_calls import Json

_TRIES = 3


def _replica_died() -> Refusal:
    message = "the replica that was serving this request died; send it again"
    return Refusal(503, message, None, "replica_died")


class RayService:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self.model = Path(settings.model).stem
        self._replicas: Any = replicas
        self._streams: Any = replicas.options(stream=True)
        self._settings = settings
        self._vocabulary = Vocabulary(settings.model, settings.llama.get("chat_format"))
        self._pins = SharedPins(replicas)

    async def generate(self, tenant: Tenant, body: Generation) -> AsyncGenerator[Json, None]:
        """A request goes to another replica if its own dies before anything was sent."""
        self._pins.start()
        route, has_begun = await asyncio.to_thread(self._route, tenant, body), False
        for _ in range(_TRIES):
            replies = self._streams.generate.remote(tenant, body, route=route)
            try:
                async for reply in replies:
                    has_begun = True
                    yield unless_refused(reply)
            except GONE:
                if has_begun:
                    break
            except BaseException:
                replies.cancel()
                raise
            else:
                return
        raise _replica_died()

    async def act(self, action: Action, tenant: Tenant, body: Prompted) -> Json:
        self._pins.start()
        if action == "forget":
            self._vocabulary.reader.forget()
        if action not in ("lookup", "warm"):
            return await self._pins.change(action, tenant, body)
        route, stores = await asyncio.to_thread(self._route, tenant, body), action == "warm"
        for _ in range(_TRIES):
            with contextlib.suppress(*GONE):
                call = self._replicas.act.remote(action, tenant, body, route=route, stores=stores)
                return unless_refused(await call)
        raise _replica_died()

    async def stats(self) -> dict[str, Stats]:
        return dict(await ask_all(self._replicas, "stats"))

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
        return dict(await ask_all(self._replicas, "picture", tenant, text))

    def _route(self, tenant: Tenant, body: Prompted) -> Route:
        namespace = tenant.namespace(body.cache_salt)
        trims = self._settings.cache.get("overflow") == "trim"
        renderer = self._vocabulary.renderer(self._settings.n_ctx, namespace, trims=trims)
        with contextlib.suppress(Refusal), refusing(body.field):
            reply = body.max_tokens if isinstance(body, Generation) else None
            return route_of(namespace, renderer.request(*body.plain(), reply)[0])
        return Route()  # the replica will refuse it, unless it is only a prefix to warm
