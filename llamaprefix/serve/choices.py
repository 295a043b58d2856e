"""A request with several prompts, or `n` above 1: a request for each choice, and one answer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from llamaprefix.chat.events import Json
from llamaprefix.serve.query import Accepted, Update

_AT_ONCE = 16


async def merged(
    start: Callable[[int], AsyncGenerator[Update, None]], count: int
) -> AsyncGenerator[Update, None]:
    """Choices that start together wait in the scheduler for one prefill, and share its cells."""
    arrived: asyncio.Queue[Update | Exception | None] = asyncio.Queue()
    places = asyncio.Semaphore(_AT_ONCE)

    async def run(index: int) -> None:
        try:
            async with places, contextlib.aclosing(start(index)) as updates:
                async for update in updates:
                    arrived.put_nowait(update)
            arrived.put_nowait(None)
        except Exception as error:
            arrived.put_nowait(error)

    tasks = [asyncio.create_task(run(index)) for index in range(count)]
    unchecked = min(count, _AT_ONCE)
    try:
        while count:
            update = await arrived.get()
            if isinstance(update, Exception):
                raise update
            unchecked -= isinstance(update, Accepted)
            if update is None:
                count -= 1
            elif unchecked <= 0 or not isinstance(update, Accepted):
                yield update
    finally:
        for task in tasks:
            task.cancel()


def total_usage(usages: list[Json], per_prompt: int) -> Json:
    """A prompt counts once, with what the first of its choices found in the cache."""
    prompts = [
        min(usages[start : start + per_prompt], key=_cached)
        for start in range(0, len(usages), per_prompt)
    ]
    total: Json = _sum(usages)
    total |= {name: _sum(prompts)[name] for name in ("prompt_tokens", "prompt_tokens_details")}
    return total | {"total_tokens": total["prompt_tokens"] + total["completion_tokens"]}


def _cached(usage: Json) -> int:
    return int(usage["prompt_tokens_details"]["cached_tokens"])


def _sum(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {name: _sum([each[name] for each in values]) for name in values[0]}
    return sum(values)
