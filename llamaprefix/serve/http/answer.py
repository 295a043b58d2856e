"""Sending a request's updates to its client, in the words of a protocol's writer."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus
from starlette.responses import Response

from llamaprefix.chat.events import Event, Finish, Json
from llamaprefix.serve.choices import total_usage
from llamaprefix.serve.http.responses import json_response
from llamaprefix.serve.ops.record import Record
from llamaprefix.serve.protocols import Writer
from llamaprefix.serve.query import Progress, Query, Said, Update
from llamaprefix.serve.refusal import FAILED, OVERFLOW, Refusal

log = logging.getLogger("llamaprefix")

PING_SECONDS = 2.0  # proxies and clients give up on a stream that is silent

AppStatus.enable_automatic_graceful_drain = False  # on a signal to stop, running streams finish


class Answer:
    """The response to one request. It keeps the request's `record` up to date."""

    def __init__(self, request: Query, writer: Writer, record: Record) -> None:
        self._request = request
        self._writer = writer
        self._record = record
        self._usages: dict[int, Json] = {}

    async def response(self, updates: AsyncGenerator[Update, None]) -> Response:
        """A stream's headers go out once the request is accepted, so a refusal has its status."""
        try:
            first = await anext(updates)
        except Refusal as refusal:
            if refusal.code != OVERFLOW:
                raise
            self._record.note_overflow()
            if not (self._request.streams and self._writer.streams_overflow):
                raise
            return self._stream(
                iter([(self._writer.waiting() + self._writer.error(refusal)).encode()])
            )
        if self._request.streams:
            return self._stream(self._events(first, updates))
        choices: list[list[Event]] = [[] for _ in range(self._request.n_choices)]
        update: Update | None = first
        async with contextlib.aclosing(updates):
            while update is not None:
                self._see(update)
                if isinstance(update, Said):
                    choices[update.choice] += update.events
                update = await anext(updates, None)
        return json_response(self._writer.whole(choices, self._usage()))

    def _stream(self, events: Iterator[bytes] | AsyncIterator[bytes]) -> Response:
        def ping() -> Any:
            return f": ping\n\n{self._writer.waiting()}".encode()

        headers = {"Cache-Control": "no-cache"}
        return EventSourceResponse(
            events, headers=headers, ping=PING_SECONDS, ping_message_factory=ping
        )

    async def _events(
        self, update: Update | None, rest: AsyncGenerator[Update, None]
    ) -> AsyncIterator[bytes]:
        has_spoken = False
        try:
            async with contextlib.aclosing(rest):
                if opening := self._writer.waiting():
                    yield opening.encode()
                while update is not None:
                    if isinstance(update, Said):
                        if not has_spoken or isinstance(update.events[-1], Finish):
                            self._see(update)
                        has_spoken = True
                        yield self._writer.part(*update).encode()
                    elif isinstance(update, Progress):
                        self._see(update)
                        yield f": prefill {update.done}/{update.total}\n\n".encode()
                    update = await anext(rest, None)
            yield self._writer.end(self._usage()).encode()
        except Refusal as refusal:
            yield self._writer.error(refusal).encode()
        except Exception:
            log.exception("a stream failed")
            yield self._writer.error(FAILED).encode()

    def _see(self, update: Update) -> None:
        self._record.note(update, streams=self._request.streams)
        if isinstance(update, Said) and isinstance(finish := update.events[-1], Finish):
            self._usages[update.choice] = finish.usage

    def _usage(self) -> Json:
        usage = total_usage([each for _, each in sorted(self._usages.items())], self._request.n)
        self._record.note_usage(usage)
        return usage
