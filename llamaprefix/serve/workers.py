"""The threads that work for the server's requests, and the way from the engine loop to asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llamaprefix.chat.render import pacing
from llamaprefix.model.ticket import Sink
from llamaprefix.scheduler.request import Output

T = TypeVar("T")

_RENDERERS = 2  # rendering holds the GIL, so more would add nothing
_MOST_WAITERS = 256  # threads for work that blocks; one starts only when none is free


class Workers:
    """Keeps slow work off asyncio's thread. Cancelling a task stops its work at the next check."""

    def __init__(self) -> None:
        self._renderers = ThreadPoolExecutor(_RENDERERS, "llamaprefix-render")
        self._waiters = ThreadPoolExecutor(_MOST_WAITERS, "llamaprefix-wait")
        self._outputs: deque[tuple[asyncio.Queue[Output], Output]] = deque()
        self._is_woken = False

    async def render(self, work: Callable[[], T], *, is_heavy: bool = False) -> T:
        """For work that is usually quick. If it proves heavy, it starts again among the slow."""
        if not is_heavy:
            with contextlib.suppress(pacing.TooSlow):
                return await _run(self._renderers, lambda _: work(), may_be_heavy=False)
        return await self.wait_for(lambda _: work())

    async def wait_for(self, work: Callable[[threading.Event], T]) -> T:
        """For work that may block for long. It is given the event that cancels it."""
        return await _run(self._waiters, work, may_be_heavy=True)

    def sink(self, queue: asyncio.Queue[Output]) -> Sink:
        """It fills `queue` from the engine loop. A step wakes asyncio once for all its streams."""
        loop = asyncio.get_running_loop()

        def send(output: Output) -> None:
            self._outputs.append((queue, output))
            if not self._is_woken:
                self._is_woken = True
                try:
                    loop.call_soon_threadsafe(self._deliver)
                except RuntimeError:  # asyncio's loop has been closed
                    self._is_woken = False

        return send

    def _deliver(self) -> None:
        self._is_woken = False
        while self._outputs:
            queue, output = self._outputs.popleft()
            queue.put_nowait(output)


async def _run(
    threads: ThreadPoolExecutor, work: Callable[[threading.Event], T], *, may_be_heavy: bool
) -> T:
    cancel, context = threading.Event(), contextvars.copy_context()
    context.run(pacing.cancel.set, cancel)
    context.run(pacing.may_be_heavy.set, may_be_heavy)
    try:
        return await asyncio.wrap_future(threads.submit(context.run, work, cancel))
    except asyncio.CancelledError:
        cancel.set()
        raise
