"""Events in the shapes of OpenAI's Chat Completions, which are also stock's."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence

from llamaprefix.chat.events import (
    Arguments,
    CallStart,
    Event,
    Finish,
    Json,
    Logprobs,
    Text,
    Thought,
    as_message,
    tool_call,
)


def chat_head(model: str, kind: str) -> Json:
    identity = f"chatcmpl-{uuid.uuid4()}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def completion_head(model: str) -> Json:
    identity = f"cmpl-{uuid.uuid4()}"
    return {
        "id": identity,
        "object": "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def whole_choice(index: int, events: Sequence[Event]) -> Json:
    *_, finish = events
    assert isinstance(finish, Finish)
    return {
        "index": index,
        "message": as_message(events),
        "logprobs": joined_logprobs(events),
        "finish_reason": finish.reason,
    }


def joined_logprobs(events: Sequence[Event]) -> Json | None:
    if not (parts := [event.values for event in events if isinstance(event, Logprobs)]):
        return None
    return {
        name: None if first is None else [entry for part in parts for entry in part[name]]
        for name, first in parts[0].items()
    }


class Deltas:
    """Writes one choice of a stream. The role has a chunk of its own, and so has the finish."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._has_begun = False
        self._n_calls = 0
        self._logprobs: list[Event] = []  # that wait for a chunk

    def of(self, events: Sequence[Event]) -> list[Json]:
        chunks = []
        if not self._has_begun:
            self._has_begun = True
            chunks.append(self._choice({"role": "assistant", "content": ""}))
        for event in events:
            match event:
                case Text(text):
                    chunks.append(self._choice({"content": text}))
                case Thought(text):
                    chunks.append(self._choice({"reasoning_content": text}))
                case CallStart(call_id, name):
                    self._n_calls += 1
                    chunks.append(self._of_call(tool_call(call_id, name, "")))
                case Arguments(text):
                    chunks.append(self._of_call({"function": {"arguments": text}}))
                case Logprobs():
                    self._logprobs.append(event)
                case Finish(reason):
                    chunks.append(self._choice({}, reason))
        return chunks

    def _of_call(self, part: Json) -> Json:
        return self._choice({"tool_calls": [{"index": self._n_calls - 1, **part}]})

    def _choice(self, delta: Json, reason: str | None = None) -> Json:
        logprobs = joined_logprobs(self._logprobs) if self._logprobs else None
        self._logprobs = []
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
