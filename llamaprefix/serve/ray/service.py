"""The routes' view of many replicas."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from llamaprefix.core.routing import Route
from llamaprefix.dropin.vocabulary import Vocabulary
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Stats
from llamaprefix.runtime.fingerprints import route_of
from llamaprefix.serve.bodies import Generation, Prompted
from llamaprefix.serve.pins import name_of
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.replies import refusing
from llamaprefix.serve.service import Action, Tenant
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tool_calls import Json

log = logging.getLogger("llamaprefix")

_TRIES = 3
_PIN_SECONDS = 5  # a new replica gets the others' pins within so long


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
        self._pinning = asyncio.Lock()
        self._spreading: asyncio.Task[None] | None = None

    async def generate(self, tenant: Tenant, body: Generation) -> AsyncGenerator[Json, None]:
        """A request goes to another replica if its own dies before anything was sent."""
        route, has_begun = await asyncio.to_thread(self._route, tenant, body), False
        for _ in range(_TRIES):
            replies = self._streams.generate.remote(tenant, body, route=route)
            try:
                async for reply in replies:
                    has_begun = True
                    yield _unless_refused(reply)
            except RayActorError:
                if has_begun:
                    break
            except BaseException:
                replies.cancel()
                raise
            else:
                return
        raise _replica_died()

    async def act(self, action: Action, tenant: Tenant, body: Prompted) -> Json:
        if action in ("lookup", "warm"):
            route = await asyncio.to_thread(self._route, tenant, body)
            for _ in range(_TRIES):
                call = self._replicas.act.remote(
                    action, tenant, body, route=route, stores=action == "warm"
                )
                with contextlib.suppress(RayActorError):
                    return _unless_refused(await call)
            raise _replica_died()
        if action == "forget":
            self._vocabulary.reader.forget()
        async with self._pinning:
            boards = await self._ask_all("pins") if action == "pin" else []
            replies = await self._ask_all("act", action, tenant, body, must=action != "pin")
            is_new = not any((tenant, name_of(body)) in board for board in boards)
            if action == "pin" and is_new and any(isinstance(each, Refusal) for each in replies):
                await self._ask_all("act", "unpin", tenant, body)
            elif action == "pin" and self._spreading is None:
                self._spreading = asyncio.create_task(self._spread_pins())
        return max(map(_unless_refused, replies), key=lambda reply: list(reply.values()))

    async def stats(self) -> dict[str, Stats]:
        return dict(await self._ask_all("stats"))

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
        return dict(await self._ask_all("picture", tenant, text))

    def _route(self, tenant: Tenant, body: Prompted) -> Route:
        namespace = tenant.namespace(body.cache_salt)
        vocabulary = self._vocabulary.within(namespace)
        with contextlib.suppress(Refusal), refusing(body.field):
            prompt, tools = body.plain()
            if body.messages and self._settings.cache.get("overflow") == "trim":
                reply = getattr(body, "max_completion_tokens", 0) or getattr(body, "max_tokens", 0)
                prompt = vocabulary.trimmed(prompt, tools, self._settings.n_ctx, reply)
            return route_of(namespace, vocabulary.tokens(prompt, tools))
        return Route()  # the replica will refuse it, unless it is only a prefix to warm

    async def _ask_all(self, method: str, *args: Any, must: bool = False) -> list[Any]:
        """With `must`, a replica that can't be reached is an error, since it may come back."""
        outcomes = await self._replicas.broadcast(method, *args).results_async(
            return_exceptions=True
        )
        replies = [each for each in outcomes if not isinstance(each, RayActorError)]
        for each in replies:
            if isinstance(each, Exception) and not isinstance(each, Refusal):
                raise each
        if not replies or (must and len(replies) < len(outcomes)):
            raise Refusal(503, "a replica did not answer; send it again", None, "replica_died")
        return replies

    async def _spread_pins(self) -> None:
        while True:
            await asyncio.sleep(_PIN_SECONDS)
            try:
                async with self._pinning:
                    boards = await self._ask_all("pins")
                    for key, body in {k: v for each in boards for k, v in each.items()}.items():
                        if not all(key in each for each in boards):
                            await self._ask_all("act", "pin", key[0], body)
            except Exception as error:
                log.warning("pins were not passed on to new replicas: %s", type(error).__name__)


def _unless_refused(reply: Json | Refusal) -> Json:
    if isinstance(reply, Refusal):
        raise reply
    return reply
