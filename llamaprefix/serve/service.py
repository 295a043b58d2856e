"""What the routes ask of a model, in plain data, and the model in this process that answers."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Literal, Protocol

from llamaprefix.config import parse_size
from llamaprefix.dropin.asynchronous import AsyncLlama
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import ConfigError
from llamaprefix.insight.picture import Picture
from llamaprefix.report import Report, Stats
from llamaprefix.serve.bodies import Generation, Prompted
from llamaprefix.serve.choices import merged
from llamaprefix.serve.constraints import Constraints
from llamaprefix.serve.pins import PinBoard
from llamaprefix.serve.replies import Choice, refusing
from llamaprefix.serve.tool_calls import Json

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

    def generate(self, tenant: Tenant, body: Generation) -> AsyncGenerator[Json, None]:
        """The reply, or a stream's chunks. The last one has the usage."""

    async def act(self, action: Action, tenant: Tenant, body: Prompted) -> Json: ...

    async def stats(self) -> dict[str, Stats]:
        """By replica."""

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
        """By replica."""


class LocalService:
    def __init__(self, llm: Llama, tenants: int) -> None:
        if llm.prefix_cache is None:
            raise ConfigError("this model's kind of memory is not cached, so it can't be served")
        self.model = Path(llm.model_path).stem
        self._llm = AsyncLlama(llm)
        self._constraints = Constraints(llm)
        self.pins = PinBoard[Tenant](parse_size("ram", llm.prefix_cache.config.ram), tenants)

    def generate(self, tenant: Tenant, body: Generation) -> AsyncGenerator[Json, None]:
        def start(body: Generation, scoring: Lock, sample: int) -> AsyncGenerator[Json, None]:
            if sample and body.seed is not None:
                body = body.model_copy(update={"seed": body.seed + sample})
            return self._llm._iterate(
                lambda llm: Choice(llm, body, self.model, self._constraints, scoring).replies(),
                namespace=tenant.namespace(body.cache_salt),
            )

        prompts, n = [(each, Lock()) for each in body.for_each_prompt()], body.n or 1
        starts = [partial(start, *prompt, sample) for prompt in prompts for sample in range(n)]
        return starts[0]() if len(starts) == 1 else merged(starts, n, streams=bool(body.stream))

    async def act(self, action: Action, tenant: Tenant, body: Prompted) -> Json:
        def work(llm: Llama) -> Json:
            cache = llm.with_cache(namespace=tenant.namespace(body.cache_salt)).prefix_cache
            with refusing(body.field):
                prompt, tools = body.plain()
                match action:
                    case "lookup":
                        return _report(cache.lookup(prompt, tools=tools))
                    case "warm":
                        return _report(cache.warm(prompt, tools=tools))
                    case "forget":
                        return {"removed_tokens": cache.forget(prompt, tools=tools)}
                    case "pin":
                        self.pins.keep(tenant, body, cache.pin(prompt, tools=tools))
                        return {"pinned": True}
                    case "unpin":
                        return {"released": self.pins.release(tenant, body)}

        return await self._llm.run(work)

    async def stats(self) -> dict[str, Stats]:
        return {"0": await self._llm.run(lambda llm: llm.prefix_cache.stats())}

    async def pictures(self, tenant: Tenant, *, text: bool) -> dict[str, Picture]:
        return {"0": await self._llm.run(lambda m: m.prefix_cache._picture(tenant.salt, text=text))}


def _report(report: Report) -> Json:
    counts = {"cached_tokens": report.cached_tokens, "decoded_tokens": report.decoded_tokens}
    diagnosis = report.diagnose()
    told = {"summary": str(report), "diagnosis": vars(diagnosis) | {"cure": diagnosis.cure}}
    return counts | vars(report) | told
