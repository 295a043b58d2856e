"""What the routes ask of a model, in plain data, and the model in this process that answers."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncGenerator
from pathlib import Path
from threading import Lock
from typing import Literal, Protocol

from llamaprefix.chat.events import Json
from llamaprefix.config import parse_size
from llamaprefix.dropin.asynchronous import AsyncLlama
from llamaprefix.dropin.llama import Llama
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Report, Stats
from llamaprefix.serve.choices import merged
from llamaprefix.serve.pins import PinBoard
from llamaprefix.serve.refusal import Refusal, refusing
from llamaprefix.serve.replies import Choice
from llamaprefix.serve.request import Progress, Request, Update
from llamaprefix.serve.settings import Defaults

Action = Literal["lookup", "warm", "pin", "unpin", "forget"]


@dataclasses.dataclass(frozen=True)
class Tenant:
    """The holder of one API key, or everybody on a server without keys."""

    id: str = ""

    def namespace(self, salt: str | None) -> str:
        return f"{self.id}/{salt or ''}" if self.id else salt or ""

    def salt(self, namespace: str) -> str | None:
        """None if the namespace is another's."""
        own = self.namespace("")
        return namespace.removeprefix(own) if namespace.startswith(own) else None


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

    async def stats(self) -> dict[str, Stats]:
        """By replica."""

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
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

    def generate(self, tenant: Tenant, request: Request) -> AsyncGenerator[Update, None]:
        request = dataclasses.replace(request, sampling=self._defaults.sampling | request.sampling)
        handler = self._defaults.handler(request.options)
        scoring = [Lock() for _ in range(request.n_choices // request.n)]

        def start(index: int) -> AsyncGenerator[Update, None]:
            lock = scoring[index // request.n]
            return self._llm._iterate(
                lambda llm: Choice(llm, handler, request, index, lock).updates(),
                Progress,
                namespace=self._namespace(tenant, request),
                breakpoints=request.breakpoints,
                retains=request.retains,
            )

        return start(0) if request.n_choices == 1 else merged(start, request.n_choices)

    async def tokens(self, tenant: Tenant, request: Request) -> list[int]:
        def work(llm: Llama) -> list[int]:
            with refusing(request.prompt_field):
                renderer = self._view(llm, tenant, request)._renderer()
                return renderer.whole(request.prompt_of(0), request.tools)

        return await self._llm.run(work)

    async def act(self, action: Action, tenant: Tenant, request: Request) -> Json:
        if not self._is_cached:
            raise Refusal(409, "this model runs uncached; the server's log says why")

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

        return await self._llm.run(work)

    async def stats(self) -> dict[str, Stats]:
        if not self._is_cached:
            return {}
        return {"0": await self._llm.run(lambda llm: llm.prefix_cache.stats())}

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
        if not self._is_cached:
            return {"0": Picture("This model runs uncached.", ())}
        return {"0": await self._llm.run(lambda m: m.prefix_cache._picture(tenant.salt, text=text))}

    def _namespace(self, tenant: Tenant, request: Request) -> str:
        """An uncached model has none, and starts every request from nothing."""
        return tenant.namespace(request.salt) if self._is_cached else ""

    def _view(self, llm: Llama, tenant: Tenant, request: Request) -> Llama:
        view = llm.with_cache(namespace=self._namespace(tenant, request))
        view.chat_handler = self._defaults.handler(request.options)
        return view


def _report(report: Report) -> Json:
    counts = {"cached_tokens": report.cached_tokens, "decoded_tokens": report.decoded_tokens}
    diagnosis = report.diagnose()
    told = {"summary": str(report), "diagnosis": vars(diagnosis) | {"cure": diagnosis.cure}}
    return counts | vars(report) | told
