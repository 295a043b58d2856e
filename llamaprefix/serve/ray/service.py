"""The routes' view of many replicas."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from llamaprefix.cache.fingerprints import route_of
from llamaprefix.chat import pacing
from llamaprefix.chat.events import Json
from llamaprefix.chat.media import without_images
from llamaprefix.chat.renderer import Renderer
from llamaprefix.core.routing import Route
from llamaprefix.dropin.vocabulary import Vocabulary
from llamaprefix.report import Stats
from llamaprefix.serve.activity import Overview
from llamaprefix.serve.ray.calls import GONE, ask_all, unless_refused
from llamaprefix.serve.ray.pins import ReplicatedPins
from llamaprefix.serve.refusal import Refusal, refusing
from llamaprefix.serve.request import Request, Said, Update
from llamaprefix.serve.service import Action
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant

T = TypeVar("T")

_TRIES = 3


def _replica_died() -> Refusal:
    message = "the replica that was serving this request died; send it again"
    return Refusal(503, message, None, "replica_died")


async def _in_a_thread(render: Callable[..., T], *args: Any) -> T:
    """Cancelling it stops a template that is taking long."""
    is_over = threading.Event()

    def work() -> T:
        pacing.cancel.set(is_over)
        return render(*args)

    try:
        return await asyncio.to_thread(work)
    finally:
        is_over.set()


class RayService:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self.model = settings.defaults.alias or Path(settings.model).stem
        self._replicas: Any = replicas
        self._streams: Any = replicas.options(stream=True)
        self._settings = settings
        self._vocabulary = Vocabulary(settings.model, settings.llama.get("chat_format"))
        dialect = settings.defaults.handler().dialect(self._vocabulary, with_tools=True)
        self.lack_of_tools = dialect.lack_of_tools
        self._pins = ReplicatedPins(replicas)

    async def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Update, None]:
        """A request goes to another replica if its own dies before anything was sent."""
        self._pins.start()
        route, has_begun = await _in_a_thread(self._route, tenant, request), False
        for _ in range(_TRIES):
            replies = self._streams.generate.remote(
                tenant, request, route=route, stores=request.store
            )
            try:
                async for reply in replies:
                    has_begun |= isinstance(reply, Said)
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

    async def tokens(self, tenant: Tenant, request: Request) -> list[int]:
        if request.has_images:
            tokens: list[int] = unless_refused(await self._replicas.tokens.remote(tenant, request))
            return tokens
        whole = self._renderer(tenant, request).whole
        with refusing(request.prompt_field):
            return await _in_a_thread(whole, request.prompt_of(0), request.tools)

    async def act(self, action: Action, tenant: Tenant, request: Request) -> Json:
        self._pins.start()
        if action == "forget":
            self._vocabulary.reader.forget(tenant.namespace(request.salt).__eq__)
        if action not in ("lookup", "warm"):
            return await self._pins.change(action, tenant, request)
        route, stores = await _in_a_thread(self._route, tenant, request), action == "warm"
        for _ in range(_TRIES):
            with contextlib.suppress(*GONE):
                call = self._replicas.act.remote(
                    action, tenant, request, route=route, stores=stores
                )
                answer: Json = unless_refused(await call)
                return answer
        raise _replica_died()

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        self._vocabulary.reader.forget(lambda namespace: tenant.salt(namespace) is not None)
        return await self._pins.clear(tenant, salt)

    async def stats(self) -> dict[str, Stats]:
        return {name: stats for name, stats in await ask_all(self._replicas, "stats") if stats}

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        return dict(await ask_all(self._replicas, "overview", tenant, text))

    def _renderer(self, tenant: Tenant, request: Request) -> Renderer:
        settings = self._settings
        may_remember = request.store and settings.cache.get("ttl") is None  # nothing sweeps here
        return self._vocabulary.renderer(
            settings.n_ctx,
            tenant.namespace(request.salt) if may_remember else None,
            trims=settings.cache.get("overflow") == "trim",
            handler=settings.defaults.handler(request.options),
        )

    def _route(self, tenant: Tenant, request: Request) -> Route:
        renderer = self._renderer(tenant, request)
        chat = without_images(request.messages or ())
        with contextlib.suppress(Refusal), refusing(request.prompt_field):
            reply = (self._settings.defaults.sampling | request.sampling).get("max_tokens")
            tokens, _ = renderer.request(chat or request.prompt_of(0), request.tools, reply)
            return route_of(tenant.namespace(request.salt), tokens)
        return Route()  # the replica will refuse it, unless it is only a prefix to warm
