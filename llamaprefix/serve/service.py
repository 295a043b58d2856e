"""What the routes ask of a model, in plain data, and the model in this process that answers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from pathlib import Path
from threading import Lock
from typing import Literal, Protocol

from llamaprefix.chat.events import Json
from llamaprefix.config import parse_size
from llamaprefix.core.branch import next_moment
from llamaprefix.dropin.asynchronous import AsyncLlama
from llamaprefix.dropin.llama import Llama
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Report, Stats
from llamaprefix.serve.activity import Activity, Overview
from llamaprefix.serve.choices import merged
from llamaprefix.serve.pins import PinBoard
from llamaprefix.serve.refusal import Refusal, refusing
from llamaprefix.serve.replies import Choice
from llamaprefix.serve.request import Progress, Request, Update
from llamaprefix.serve.settings import Defaults
from llamaprefix.serve.tenants import Tenant
from llamaprefix.serve.users import SharingAdvice

Action = Literal["lookup", "warm", "pin", "unpin", "forget"]
MOST_WITH_IMAGES = 8  # requests at once; each keeps its images, resized, for as long as it runs


class Service(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def lack_of_tools(self) -> str | None:
        """Why a request with tools will be refused, if it will."""

    def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Update, None]: ...

    async def tokens(self, tenant: Tenant, request: Request) -> list[int]:
        """Of its whole prompt, however long."""

    async def act(self, action: Action, tenant: Tenant, request: Request) -> Json: ...

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        """None means every salt."""

    async def stats(self) -> dict[str, Stats]:
        """By replica."""

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        """By replica."""


class LocalService:
    """Runs each request on a worker thread, with a view of the model for that request alone."""

    def __init__(self, llm: Llama, tenants: int, defaults: Defaults | None = None) -> None:
        self._defaults = defaults = defaults or Defaults()
        self._llm = AsyncLlama(llm)
        self.model = defaults.alias or Path(llm.model_path).stem
        self.lack_of_tools = defaults.handler().dialect(llm, with_tools=True).lack_of_tools
        defaults.handler().projector(llm)  # so that a bad file fails now
        self._is_cached = llm.prefix_cache is not None
        ram = parse_size("ram", llm.prefix_cache.config.ram) if self._is_cached else 0
        self.pins = PinBoard[Tenant](ram, tenants)
        self._has_keys = tenants > 0
        self._activity = Activity()
        self._advice = SharingAdvice()
        self._image_places = asyncio.Semaphore(MOST_WITH_IMAGES)
        for request in defaults.shared if self._is_cached else ():
            operator = llm._derive()
            operator.chat_handler = defaults.handler(request.options)
            operator.prefix_cache.pin(request.prompt_of(0), tools=request.tools, shared=True)

    def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Update, None]:
        request = dataclasses.replace(request, sampling=self._defaults.sampling | request.sampling)
        handler = self._defaults.handler(request.options)
        began = next_moment()
        scoring = [Lock() for _ in range(request.n_choices // request.n)]

        def note(report: Report) -> None:
            self._activity.note(tenant, report)
            self._advice.note(tenant.namespace(request.salt), request, report)

        def start(index: int) -> AsyncGenerator[Update, None]:
            lock = scoring[index // request.n]
            updates: AsyncGenerator[Update, None] = self._llm._iterate(
                lambda llm: Choice(llm, handler, request, index, lock).updates(),
                Progress,
                **self._options(tenant, request),
                on_report=note,
                breakpoints=request.breakpoints,
                retains=request.retains,
                began=began,
            )
            return self._in_its_turn(updates) if request.has_images else updates

        return start(0) if request.n_choices == 1 else merged(start, request.n_choices)

    async def tokens(self, tenant: Tenant, request: Request) -> list[int]:
        def work(llm: Llama) -> list[int]:
            with refusing(request.prompt_field):
                renderer = self._view(llm, tenant, request)._renderer()
                return renderer.whole(request.prompt_of(0), request.tools)

        return await self._llm.run(work)

    async def act(self, action: Action, tenant: Tenant, request: Request) -> Json:
        self._require_cache()

        def work(llm: Llama) -> Json:
            cache = self._view(llm, tenant, request).prefix_cache
            prompt, tools = request.prompt_of(0), request.tools
            with refusing(request.prompt_field):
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
            return await self._llm.run(work)

    async def clear(self, tenant: Tenant, salt: str | None) -> Json:
        def work(llm: Llama) -> Json:
            cache = llm.with_cache(namespace=tenant.namespace(salt)).prefix_cache
            with refusing("cache_salt"):
                if salt is not None:
                    return {"removed_tokens": cache._clear_namespace(), "unattributed": 0}
                removed, unknown = cache._clear_tenant(tenant.id)
            return {"removed_tokens": removed, "unattributed": unknown}

        self._require_cache()
        return await self._llm.run(work)

    async def stats(self) -> dict[str, Stats]:
        if not self._is_cached:
            return {}
        return {"0": await self._llm.run(lambda llm: llm.prefix_cache.stats())}

    async def overviews(self, tenant: Tenant, *, text: bool) -> dict[str, Overview]:
        def name_of(namespace: str) -> str | None:
            return f"{namespace.partition('/')[0]}/…" if is_operator else tenant.salt(namespace)

        def work(llm: Llama) -> Overview:
            cache, scheduler = llm.prefix_cache, llm._prefix_frames.backend.loop.scheduler
            picture = cache._picture(name_of, text=text and not is_operator, sees_all=not tenant.id)
            queue = len(scheduler.running), len(scheduler.waiting)
            return Overview(minutes, picture, cache.stats(), *queue)

        is_operator, minutes = self._has_keys and not tenant.id, self._activity.of(tenant)
        if not self._is_cached:
            return {"0": Overview(minutes, Picture("This model runs uncached.", ()))}
        return {"0": await self._llm.run(work)}

    async def _in_its_turn(
        self, updates: AsyncGenerator[Update, None]
    ) -> AsyncGenerator[Update, None]:
        async with self._image_places, contextlib.aclosing(updates):
            async for update in updates:
                yield update

    def _require_cache(self) -> None:
        if not self._is_cached:
            raise Refusal(409, "this model runs uncached; the server's log says why")

    def _options(self, tenant: Tenant, request: Request) -> Json:
        """An uncached model has none, and starts every request from nothing."""
        namespace = tenant.namespace(request.salt)
        options = {"namespace": namespace, "reuse": request.reuse, "store": request.store}
        return options if self._is_cached else {}

    def _view(self, llm: Llama, tenant: Tenant, request: Request) -> Llama:
        view = llm.with_cache(**self._options(tenant, request))
        view.chat_handler = self._defaults.handler(request.options)
        return view


def _report(report: Report) -> Json:
    counts = {"cached_tokens": report.cached_tokens, "decoded_tokens": report.decoded_tokens}
    diagnosis = report.diagnose()
    told = {"summary": str(report), "diagnosis": vars(diagnosis) | {"cure": diagnosis.cure}}
    return counts | vars(report) | told
