"""What the routes ask of a model, in plain data, and the model in this process that answers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from llamaprefix.chat.events import Json
from llamaprefix.chat.prompter import Prompter
from llamaprefix.core.branch import next_moment
from llamaprefix.insight.picture import Picture
from llamaprefix.model.model import Model
from llamaprefix.model.options import Options
from llamaprefix.model.prefix_cache import PrefixCache
from llamaprefix.report import Report, Stats
from llamaprefix.serve.choices import merged
from llamaprefix.serve.ops.activity import Activity, Overview
from llamaprefix.serve.pins import PinBoard
from llamaprefix.serve.query import Query, Update
from llamaprefix.serve.refusal import Refusal, refusing
from llamaprefix.serve.replies import Choice
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant
from llamaprefix.serve.users import SharingAdvice
from llamaprefix.serve.workers import Workers

Action = Literal["lookup", "warm", "pin", "unpin", "forget"]
MOST_WITH_IMAGES = 8  # requests at once; each keeps its images, resized, for as long as it runs


class Service(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def lack_of_tools(self) -> str | None:
        """Why a request with tools will be refused, if it will."""

    @property
    def failure(self) -> str | None:
        """Why it can't answer until it is restarted, if it can't."""

    async def settings(self) -> list[str]:
        """What each replica runs with, in words."""

    async def n_ctx(self) -> int:
        """The most tokens that any request may have, with its reply."""

    def generate(self, tenant: Tenant, request: Query) -> AsyncGenerator[Update, None]: ...

    async def tokens(self, tenant: Tenant, request: Query) -> list[int]:
        """Of its whole prompt, however long."""

    async def act(self, action: Action, tenant: Tenant, request: Query) -> Json: ...

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        """None means every salt."""

    async def stats(self) -> dict[str, Stats]:
        """By replica."""

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        """By replica."""


class LocalService:
    """Answers from one `Model`. A running request has no thread: it is a task on asyncio."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._defaults = settings.defaults
        self.model = settings.name
        self.lack_of_tools = self._prompter(Options()).dialect(with_tools=True).lack_of_tools
        self.pins = PinBoard[Tenant](model.manager.ram_bytes, settings.tenants)
        self._has_keys = settings.tenants > 0
        self._workers = Workers()
        self._activity = Activity()
        self._advice = SharingAdvice()
        self._image_places = asyncio.Semaphore(MOST_WITH_IMAGES)
        for request in self._defaults.shared if model.is_cached else ():
            cache = self._cache(Options(), request)
            cache.pin(request.prompt_of(0), tools=request.tools, shared=True)

    @property
    def failure(self) -> str | None:
        return self._model.failure

    async def settings(self) -> list[str]:
        return [str(self._model.settings)]

    async def n_ctx(self) -> int:
        return self._model.n_ctx

    def generate(self, tenant: Tenant, request: Query) -> AsyncGenerator[Update, None]:
        request = dataclasses.replace(request, sampling=self._defaults.sampling | request.sampling)

        def note(report: Report) -> None:
            self._activity.note(tenant, report)
            self._advice.note(tenant.namespace(request.salt), request, report)

        options = dataclasses.replace(self._options(tenant, request), on_report=note)
        prompter = self._prompter(options, request)
        scoring = [asyncio.Lock() for _ in range(request.n_choices // request.n)]

        def start(index: int) -> AsyncGenerator[Update, None]:
            choice = Choice(self._model, self._workers, prompter, options, request, index)
            updates = choice.updates(scoring[index // request.n])
            return self._in_its_turn(updates) if request.has_images else updates

        return start(0) if request.n_choices == 1 else merged(start, request.n_choices)

    async def tokens(self, tenant: Tenant, request: Query) -> list[int]:
        renderer = self._model.renderer(self._prompter(self._options(tenant, request), request))
        with refusing(request.prompt_field):
            return await self._workers.render(
                lambda: renderer.whole(request.prompt_of(0), request.tools)
            )

    async def act(self, action: Action, tenant: Tenant, request: Query) -> Json:
        self._require_cache()
        options = self._options(tenant, request)

        def work(cancel: threading.Event) -> Json:
            cache = self._cache(dataclasses.replace(options, cancel=cancel), request)
            prompt, tools = request.prompt_of(0), request.tools
            match action:
                case "lookup":
                    return _report(cache.lookup(prompt, tools=tools))
                case "warm":
                    return _report(cache.warm(prompt, tools=tools))
                case "forget":
                    return {"removed_tokens": cache.forget(prompt, tools=tools)}
                case "pin":
                    self.pins.keep(tenant, request, cache.pin(prompt, tools=tools))
                    return {"pinned": True}
                case "unpin":
                    return {"released": self.pins.release(tenant, request)}

        async with self._image_places if request.has_images else contextlib.nullcontext():
            with refusing(request.prompt_field):
                return await self._workers.wait_for(work)

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        def work(cancel: threading.Event) -> tuple[int, int]:
            if salt is None:
                return self._model.clear_tenant(tenant.id)
            return self._model.clear_namespace(tenant.namespace(salt)), 0

        self._require_cache()
        with refusing("cache_salt"):
            removed, unknown = await self._workers.wait_for(work)
        return {"removed_tokens": removed, "unattributed": unknown}

    async def stats(self) -> dict[str, Stats]:
        if not self._model.is_cached:
            return {}
        return {"0": await self._workers.wait_for(lambda _: self._model.stats())}

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        def name_of(namespace: str) -> str | None:
            return f"{namespace.partition('/')[0]}/…" if is_operator else tenant.salt(namespace)

        def work(cancel: threading.Event) -> Overview:
            picture = model.picture(name_of, text=text and not is_operator, whole=not tenant.id)
            return Overview(minutes, picture, model.stats(), *model.queue())

        model, minutes = self._model, self._activity.of(tenant)
        is_operator = self._has_keys and not tenant.id
        if not model.is_cached:
            return {"0": Overview(minutes, Picture("This model runs uncached.", ()))}
        return {"0": await self._workers.wait_for(work)}

    async def _in_its_turn(
        self, updates: AsyncGenerator[Update, None]
    ) -> AsyncGenerator[Update, None]:
        async with self._image_places, contextlib.aclosing(updates):
            async for update in updates:
                yield update

    def _require_cache(self) -> None:
        if not self._model.is_cached:
            raise Refusal(409, "this model runs uncached; the server's log says why")

    def _options(self, tenant: Tenant, request: Query) -> Options:
        return Options(
            namespace=tenant.namespace(request.salt),
            reuse=request.reuse and self._model.is_cached,
            store=request.store and self._model.is_cached,
            began=next_moment(),
            is_root=False,
        )

    def _prompter(self, options: Options, request: Query | None = None) -> Prompter:
        model, tokenize = self._model, self._model.tokenizer_for(options.handle())
        chat_options = request.options if request else None
        return self._defaults.prompter(model.vocabulary, tokenize, chat_options, model.projector)

    def _cache(self, options: Options, request: Query) -> PrefixCache:
        prompter = self._prompter(options, request)
        return PrefixCache(self._model, options, lambda: self._model.renderer(prompter))


def _report(report: Report) -> Json:
    counts = {"cached_tokens": report.cached_tokens, "decoded_tokens": report.decoded_tokens}
    diagnosis = report.diagnose()
    told = {"summary": str(report), "diagnosis": vars(diagnosis) | {"cure": diagnosis.cure}}
    return counts | vars(report) | told
