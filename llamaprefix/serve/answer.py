"""Sending a request's updates to its client, in the words of a protocol's writer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from llamaprefix.chat.events import Event, Finish, Json
from llamaprefix.dropin.asynchronous import started
from llamaprefix.serve.choices import total_usage
from llamaprefix.serve.http import json_response
from llamaprefix.serve.protocols import Writer
from llamaprefix.serve.record import Record
from llamaprefix.serve.refusal import FAILED, Refusal
from llamaprefix.serve.request import Progress, Request, Said, Update

log = logging.getLogger("llamaprefix")

PING_SECONDS = 2.0  # of silence in a stream; proxies and clients give up on a dead line


class Answer:
    """The response to one request. It keeps the request's `record` up to date."""

    def __init__(self, request: Request, writer: Writer, record: Record) -> None:
        self._request = request
        self._writer = writer
        self._record = record
        self._usages: dict[int, Json] = {}

    async def response(self, updates: AsyncGenerator[Update, None]) -> Response:
        """A stream's headers go out once the request is accepted, so a refusal has its status."""
        updates = await started(updates)
        if self._request.streams:
            return _EventStream(self._events(updates))
        choices: list[list[Event]] = [[] for _ in range(self._request.n_choices)]
        async with contextlib.aclosing(updates):
            async for update in updates:
                self._see(update)
                if isinstance(update, Said):
                    choices[update.choice] += update.events
        return json_response(self._writer.whole(choices, self._usage()))

    async def _events(self, updates: AsyncGenerator[Update, None]) -> AsyncIterator[str]:
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    self._see(update)
                    if isinstance(update, Progress):
                        yield f": prefill {update.done}/{update.total}\n\n"
                    elif isinstance(update, Said):
                        yield self._writer.part(*update)
            yield self._writer.end(self._usage())
        except Refusal as refusal:
            yield self._writer.error(refusal)
        except Exception:
            log.exception("a stream failed")
            yield self._writer.error(FAILED)

    def _see(self, update: Update) -> None:
        self._record.note(update, streams=self._request.streams)
        if isinstance(update, Said) and isinstance(finish := update.events[-1], Finish):
            self._usages[update.choice] = finish.usage

    def _usage(self) -> Json:
        usage = total_usage([each for _, each in sorted(self._usages.items())], self._request.n)
        self._record.note_usage(usage)
        return usage


class _EventStream(StreamingResponse):
    """Server-sent events, with a comment whenever nothing else has been sent for a while."""

    def __init__(self, events: AsyncIterator[str]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, 200, headers, "text/event-stream")
        self._events = events
        self._sent = time.monotonic()

    async def stream_response(self, send: Send) -> None:
        async def write(text: str) -> None:
            self._sent = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_pinging() -> None:
            with contextlib.suppress(OSError):
                while True:
                    await asyncio.sleep(self._sent + PING_SECONDS - time.monotonic())
                    if time.monotonic() - self._sent >= PING_SECONDS:
                        await write(": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinging = asyncio.create_task(keep_pinging())
        try:
            async for text in self._events:
                if text:
                    await write(text)
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": b"", "more_body": False})
