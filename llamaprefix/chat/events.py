"""What a reply is made of, in the order in which the model writes it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(slots=True)
class Prefilled:
    """A chat's first event, once its prompt has been read."""

    usage: Json  # so far


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class CallStart:
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """The next part of the open call's JSON object."""

    text: str


@dataclass(slots=True)
class CallEnd:
    broken: str | None = None  # all that the model wrote of it, if it was cut short or malformed


@dataclass(slots=True)
class Logprobs:
    """Of the tokens behind the events that follow, in OpenAI's shape."""

    values: Json


@dataclass(slots=True)
class Finish:
    reason: str  # "stop", "length" or "tool_calls"
    usage: Json  # in the shape of Chat Completions
    stop: str | None = None  # the caller's stop string that ended the reply
    thought_tokens: int = 0


Event = Prefilled | Text | Thought | CallStart | Arguments | CallEnd | Logprobs | Finish


def without_broken_calls(events: Iterable[Event]) -> list[Event]:
    """Where nothing has been sent yet, a broken call can still be given as the text that it was."""
    kept: list[Event] = []
    start = 0
    for event in events:
        if isinstance(event, CallStart):
            start = len(kept)
        if isinstance(event, CallEnd) and event.broken is not None:
            logprobs = [each for each in kept[start:] if isinstance(each, Logprobs)]
            kept[start:] = [*logprobs, Text(event.broken)]
        else:
            kept.append(event)
    return kept


def as_message(events: Iterable[Event]) -> Json:
    """The assistant's message, in the shape of Chat Completions."""
    texts, thoughts = [], []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in without_broken_calls(events):
        match event:
            case Text(text):
                texts.append(text)
            case Thought(text):
                thoughts.append(text)
            case CallStart():
                calls.append((event, []))
            case Arguments(text):
                calls[-1][1].append(text)
    message: Json = {"role": "assistant", "content": "".join(texts) or (None if calls else "")}
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = [tool_call(c.id, c.name, "".join(parts)) for c, parts in calls]
    return message


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
