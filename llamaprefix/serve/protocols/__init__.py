"""One module for each protocol: its bodies become a `Query`, and events become its replies."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Protocol

from llamaprefix.chat.events import Event, Json
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import Refusal


class Writer(Protocol):
    """Writes the answer to one request, whole or as server-sent events."""

    streams_overflow: bool  # its clients know of a full context only by a stream's last event

    def waiting(self) -> str:
        """The events, if any, that tell a client that its request is still under way."""

    def whole(self, choices: Sequence[list[Event]], usage: Json) -> Json: ...

    def part(self, choice: int, events: list[Event]) -> str: ...

    def end(self, usage: Json) -> str: ...

    def error(self, refusal: Refusal) -> str: ...


class Asking(Protocol):
    """A body that asks for a reply."""

    def request(self) -> Query: ...

    def salt(self, *, share_users: bool) -> str | None: ...

    def writer(self, model: str) -> Writer: ...


def named_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
