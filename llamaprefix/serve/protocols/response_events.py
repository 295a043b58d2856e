"""Writing an answer in OpenAI's Responses protocol."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llamaprefix.chat.events import (
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Json,
    Text,
    Thought,
    without_broken_calls,
)
from llamaprefix.serve.protocols import named_event
from llamaprefix.serve.refusal import Refusal

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


class ResponseWriter:
    """Builds the response item by item. Each step of that is one event of a stream.

    `calls` has the type, the name and any namespace of each tool, by the name that the model knows.
    """

    streams_overflow = True

    def __init__(self, settings: Json, calls: Mapping[str, Json]) -> None:
        self._calls = calls
        self._response = settings | {
            "id": _identity("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._items: list[Json] = []  # that are done
        self._item: Json | None = None  # that is open
        self._texts: list[str] = []  # of that one
        self._numbers = itertools.count()
        self._has_begun = False
        self._has_ended = False

    def whole(self, choices: Sequence[list[Event]], usage: Json) -> Json:
        *_, last = self._steps(without_broken_calls(choices[0]))
        response: Json = last["response"]
        return response

    def waiting(self) -> str:
        """Codex counts only events against its idle timer, and no comments."""
        if not self._has_begun:
            return self.part(0, [])
        is_silent = not (self._items or self._item or self._has_ended)
        return self._numbered(self._whole("response.in_progress")) if is_silent else ""

    def part(self, choice: int, events: list[Event]) -> str:
        return "".join(map(self._numbered, self._steps(events)))

    def end(self, usage: Json) -> str:
        return ""

    def error(self, refusal: Refusal) -> str:
        """Some clients look for the first event, and some for the second."""
        self._has_ended = True
        told = refusal.for_openai()
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        failed = self._whole("response.failed", status="failed", error=error)
        return self._numbered(told["error"] | told | {"type": "error"}) + self._numbered(failed)

    def _numbered(self, step: Json) -> str:
        return named_event(step | {"sequence_number": next(self._numbers)})

    def _whole(self, kind: str, **changes: Any) -> Json:
        return {"type": kind, "response": self._response | {"output": list(self._items)} | changes}

    def _steps(self, events: list[Event]) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from map(self._whole, ("response.created", "response.in_progress"))
        for event in events:
            match event:
                case Text(text):
                    yield from self._add_text("message", text)
                case Thought(text):
                    yield from self._add_text("reasoning", text)
                case CallStart(call_id, name):
                    call = self._calls[name]
                    empty = {"input" if call["type"] == "custom_tool_call" else "arguments": ""}
                    yield from self._open(call["type"], call_id=call_id, **call, **empty)
                case Arguments(text):
                    self._texts.append(text)
                    if self._item is not None and "arguments" in self._item:
                        yield self._step("function_call_arguments.delta", delta=text)
                case CallEnd(broken):
                    yield from self._close("completed" if broken is None else "incomplete")
                case Finish():
                    yield from self._finish(event)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if self._item is None or self._item["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(kind, content=[], **own)
            yield self._step("content_part.added", content_index=0, part=self._part(""))
        self._texts.append(text)
        yield self._step(
            f"{self._part('')['type']}.delta", content_index=0, delta=text, logprobs=[]
        )

    def _open(self, kind: str, /, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._item = {
            "id": _identity(_PREFIXES[kind]),
            "type": kind,
            "status": "in_progress",
            **fields,
        }
        yield self._step("output_item.added", item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text, self._texts = "".join(self._texts), []
        if item["type"] == "function_call":
            yield self._step("function_call_arguments.done", name=item["name"], arguments=text)
            item = item | {"arguments": text, "status": status}
        elif item["type"] == "custom_tool_call":
            yield self._step("custom_tool_call_input.delta", delta=(text := _input_in(text)))
            yield self._step("custom_tool_call_input.done", input=text)
            item = item | {"input": text, "status": status}
        else:
            part = self._part(text)
            yield self._step(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._step("content_part.done", content_index=0, part=part)
            item = item | {"content": [part], "status": status}
        yield self._step("output_item.done", item=item)
        self._items.append(item)
        self._item = None

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status = "incomplete" if finish.reason == "length" else "completed"
        if not (self._items or self._item):
            yield from self._add_text("message", "")
        yield from self._close(status)
        usage = finish.usage
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": finish.thought_tokens},
            "total_tokens": usage["total_tokens"],
        }
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._whole(f"response.{status}", status=status, usage=counts, incomplete_details=why)

    def _part(self, text: str) -> Json:
        if self._item is not None and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _step(self, kind: str, **fields: Any) -> Json:
        assert self._item is not None
        place = {"output_index": len(self._items), "item_id": self._item["id"]}
        return {"type": f"response.{kind}", **place, **fields}


def _input_in(arguments: str) -> str:
    """A custom tool takes one text. The model was asked for it as `input`, and may rename that."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case {"input": str(text)}:
                return text
            case dict(named) if len(named) == 1 and isinstance(text := named.popitem()[1], str):
                return text
    return arguments


def _identity(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
