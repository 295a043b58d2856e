"""A request with several prompts, or `n` above 1: a request for each choice, and one answer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from llamaprefix.serve.tool_calls import Json

Start = Callable[[], AsyncGenerator[Json, None]]

_AT_ONCE = 16


async def merged(
    starts: Sequence[Start], per_prompt: int, *, streams: bool
) -> AsyncGenerator[Json, None]:
    """As one choice's replies: the reply, or a stream's chunks, with the usage in the last.

    Choices that start together wait in the scheduler for one prefill, and then share its cells.
    """
    arrived: asyncio.Queue[tuple[int, Json | Exception | None]] = asyncio.Queue()
    places = asyncio.Semaphore(_AT_ONCE)

    async def run(index: int) -> None:
        try:
            async with places, contextlib.aclosing(starts[index]()) as replies:
                async for reply in replies:
                    arrived.put_nowait((index, reply))
            arrived.put_nowait((index, None))
        except Exception as error:
            arrived.put_nowait((index, error))

    tasks = [asyncio.create_task(run(index)) for index in range(len(starts))]
    head: Json = {}
    lasts: dict[int, Json] = {}
    try:
        running = len(tasks)
        while running:
            index, reply = await arrived.get()
            if isinstance(reply, Exception):
                raise reply
            if reply is None:
                running -= 1
                continue
            head = head or {name: reply[name] for name in ("id", "object", "created", "model")}
            reply = reply | head | {"choices": [c | {"index": index} for c in reply["choices"]]}
            if "usage" in reply:
                lasts[index] = reply
            elif streams:
                yield reply
    finally:
        for task in tasks:
            task.cancel()
    in_order = [lasts[index] for index in range(len(starts))]
    choices = [choice for last in in_order for choice in last["choices"]]
    yield head | {"choices": choices, "usage": _usage([e["usage"] for e in in_order], per_prompt)}


def _usage(usages: list[Json], per_prompt: int) -> Json:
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
