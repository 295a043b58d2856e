"""`AsyncLlama`: the blocking calls on worker threads, where they batch like any others."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from llamaprefix.chat.render import pacing
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import ConfigError

T = TypeVar("T")

MOST_THREADS = 256  # further calls wait in order of arrival
_END: Any = object()


class AsyncLlama:
    """Awaitable completions on `llm`, which stays usable, and stays yours to close."""

    def __init__(self, llm: Llama) -> None:
        if not isinstance(llm, Llama):
            raise ConfigError(f"AsyncLlama takes a llamaprefix.Llama, not {type(llm)!r}")
        self.llm = llm
        threads = 1 if llm.prefix_cache is None else MOST_THREADS  # stock is not thread-safe
        self._threads = ThreadPoolExecutor(threads, "llamaprefix-async")

    def with_cache(self, **options: Any) -> Self:
        """As `Llama.with_cache`. Callbacks run on a worker thread."""
        for name, value in options.items():
            if inspect.iscoroutinefunction(value):
                raise ConfigError(f"{name} runs on a worker thread, so it can't be async")
        other = copy.copy(self)
        other.llm = self.llm.with_cache(**options)
        return other

    async def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        """As `Llama.create_completion`. With `stream=True` the result is an async iterator."""
        return await self._call("create_completion", args, kwargs)

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return await self._call("__call__", args, kwargs)

    async def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        """As `Llama.create_chat_completion`. With `stream=True` the result is an async iterator."""
        return await self._call("create_chat_completion", args, kwargs)

    async def run(self, work: Callable[[Llama], T]) -> T:
        """Call `work` with the model on a worker thread. Cancelling ends its next decode."""
        async with contextlib.aclosing(self._iterate(lambda llm: [work(llm)])) as results:
            (result,) = [result async for result in results]
        return result

    async def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def work(llm: Llama) -> Any:
            return getattr(llm, name)(*args, **kwargs)

        arguments = kwargs
        if len(args) > 1:
            arguments = inspect.signature(getattr(self.llm, name)).bind(*args, **kwargs).arguments
        if arguments.get("stream"):
            return await _started(self._iterate(work))
        return await self.run(work)

    async def _iterate(self, work: Callable[[Llama], Iterable[T]]) -> AsyncGenerator[T, None]:
        """The thread runs ahead of a slow reader, so it keeps its place in the batch."""
        loop, cancel = asyncio.get_running_loop(), threading.Event()
        arrived: asyncio.Queue[tuple[T, BaseException | None]] = asyncio.Queue()

        def send(item: T, error: BaseException | None = None) -> None:
            if not cancel.is_set():
                with contextlib.suppress(RuntimeError):  # the loop has been closed
                    loop.call_soon_threadsafe(arrived.put_nowait, (item, error))

        def produce() -> None:
            pacing.cancel.set(cancel)
            try:
                with contextlib.closing(self.llm._derive(cancel=cancel, runs_ahead=True)) as llm:
                    for item in () if cancel.is_set() else work(llm):
                        if cancel.is_set():
                            break
                        send(item)
                send(_END)
            except BaseException as error:
                send(_END, error)

        try:
            self._threads.submit(contextvars.copy_context().run, produce)
            item, error = await arrived.get()
            while item is not _END:
                yield item
                item, error = await arrived.get()
        except BaseException:
            cancel.set()
            raise
        if error is not None:
            raise error


async def _started(stream: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """The same stream, once it has its first item. An error before that is raised here."""
    first = await anext(stream, _END)

    async def whole() -> AsyncGenerator[T, None]:
        async with contextlib.aclosing(stream):
            yield _END
            if first is not _END:
                yield first
            async for item in stream:
                yield item

    generator = whole()
    await anext(generator)  # closing a generator that was never entered would not close `stream`
    return generator
