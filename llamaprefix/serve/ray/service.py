"""The routes' view of many replicas."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from llamaprefix.cache.fingerprints import route_of
from llamaprefix.chat.events import Json
from llamaprefix.chat.render.media import without_images
from llamaprefix.chat.renderer import Renderer
from llamaprefix.core.routing import Route
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.report import Stats
from llamaprefix.serve.ops.activity import Overview
from llamaprefix.serve.query import Query, Said, Update
from llamaprefix.serve.ray.broadcasts import Broadcasts
from llamaprefix.serve.ray.calls import GONE, ask_all, unless_refused
from llamaprefix.serve.ray.deletions import OrderedDeletions
from llamaprefix.serve.refusal import Refusal, refusing
from llamaprefix.serve.service import Action
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant
from llamaprefix.serve.workers import Workers

_TRIES = 3


def _replica_died() -> Refusal:
    message = "the replica that was serving this request died; send it again"
    return Refusal(503, message, None, "replica_died")


class RayService:
    failure = None  # Ray replaces a replica whose device has failed

    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self.model = settings.name
        self._replicas: Any = replicas
        self._streams: Any = replicas.options(stream=True)
        self._settings = settings
        self._vocabulary = vocabulary = Vocabulary.from_file(settings.model)
        prompter = settings.defaults.prompter(vocabulary, vocabulary.tokenize)
        self.lack_of_tools = prompter.dialect(with_tools=True).lack_of_tools
        self._workers = Workers()
        self._deletions = OrderedDeletions(replicas, settings.cache.get("directory"))
        self._broadcasts = Broadcasts(replicas, self._deletions)
        self._n_ctx: int = settings.llama.get("n_ctx") or 0

    async def settings(self) -> list[str]:
        return await ask_all(self._replicas, "settings")

    async def n_ctx(self) -> int:
        """Each replica chooses by its own free memory, so this is the least of theirs."""
        self._n_ctx = int(min(await ask_all(self._replicas, "n_ctx")))
        return self._n_ctx

    async def generate(self, tenant: Tenant, request: Query) -> AsyncGenerator[Update, None]:
        """A request goes to another replica if its own dies before anything was sent."""
        self._broadcasts.start()
        route = await self._route(tenant, request)
        has_begun = False
        for _ in range(_TRIES):
            owed = await self._deletions.owed(tenant.namespace(request.salt))
            replies = self._streams.generate.remote(
                tenant, request, owed, route=route, stores=request.store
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

    async def tokens(self, tenant: Tenant, request: Query) -> list[int]:
        if request.has_images:
            tokens: list[int] = unless_refused(await self._replicas.tokens.remote(tenant, request))
            return tokens
        whole = self._renderer(tenant, request).whole
        with refusing(request.prompt_field):
            return await self._workers.render(partial(whole, request.prompt_of(0), request.tools))

    async def act(self, action: Action, tenant: Tenant, request: Query) -> Json:
        self._broadcasts.start()
        if action == "forget":
            self._vocabulary.forget(tenant.namespace(request.salt).__eq__)
        if action not in ("lookup", "warm"):
            return await self._broadcasts.change(action, tenant, request)
        route = await self._route(tenant, request)
        stores = action == "warm"
        for _ in range(_TRIES):
            owed = await self._deletions.owed(tenant.namespace(request.salt))
            with contextlib.suppress(*GONE):
                call = self._replicas.act.remote(
                    action, tenant, request, owed, route=route, stores=stores
                )
                answer: Json = unless_refused(await call)
                return answer
        raise _replica_died()

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        self._vocabulary.forget(lambda namespace: tenant.salt(namespace) is not None)
        return await self._broadcasts.clear(tenant, salt)

    async def stats(self) -> dict[str, Stats]:
        return {name: stats for name, stats in await ask_all(self._replicas, "stats") if stats}

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        owed = await self._deletions.owed(None)
        return dict(await ask_all(self._replicas, "overview", tenant, text, owed))

    def _renderer(self, tenant: Tenant, request: Query) -> Renderer:
        settings = self._settings
        may_remember = request.store and settings.cache.get("ttl") is None  # nothing sweeps here
        namespace = tenant.namespace(request.salt) if may_remember else None
        tokenize = partial(self._vocabulary.tokenize, namespace=namespace)
        prompter = settings.defaults.prompter(self._vocabulary, tokenize, request.options)
        return Renderer(prompter, self._n_ctx, trims=settings.cache.get("overflow") == "trim")

    async def _route(self, tenant: Tenant, request: Query) -> Route:
        if not self._n_ctx:
            await self.n_ctx()
        return await self._workers.render(partial(self._route_of, tenant, request))

    def _route_of(self, tenant: Tenant, request: Query) -> Route:
        renderer = self._renderer(tenant, request)
        chat = without_images(request.messages or ())
        with contextlib.suppress(Refusal), refusing(request.prompt_field):
            reply = (self._settings.defaults.sampling | request.sampling).get("max_tokens")
            tokens, _ = renderer.request(chat or request.prompt_of(0), request.tools, reply)
            return route_of(tenant.namespace(request.salt), tokens)
        return Route()  # the replica will refuse it, unless it is only a prefix to warm
