"""The one reader of chat files: requests in the server's protocols, or ShareGPT's chats."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.render.messages import for_template, one_prompt
from llamaprefix.replay import sharegpt
from llamaprefix.replay.files import (
    Foreign,
    OnError,
    chat_in,
    is_message,
    json_values,
    parse_json,
    stop_at,
)
from llamaprefix.serve.protocols.bodies import Salted
from llamaprefix.serve.protocols.chat import Chat
from llamaprefix.serve.protocols.messages import Messages
from llamaprefix.serve.protocols.responses import Responses
from llamaprefix.serve.refusal import Refusal

_PROMPTS = ("messages", "prompt", "input")
_WRAPPERS = ("request", "body", "params")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")


@dataclass(frozen=True)
class Logged:
    place: str
    prompt: Any  # messages, text or ids
    is_chat: bool
    tools: Any = None
    namespace: str = ""
    reply: str = ""  # if the log has it
    options: ChatOptions = field(default_factory=ChatOptions)
    reuse: bool = True
    store: bool = True
    refusal: str | None = None  # why the server would not take it, although the library does
    given: Any = None  # OpenAI's messages as they were written, which stock's handlers would get


def read_log(path: Path, *, transcripts: bool, on_error: OnError = stop_at) -> Iterator[Logged]:
    """`on_error` gets a `ValueError` with the place and the cause of each bad entry."""
    for place, value in _entries(json_values(path, on_error)):
        try:
            request = _request(place, value)
        except ValueError as error:
            on_error(error)
        else:
            yield from _turns(request) if transcripts and request.is_chat else [request]


def _entries(values: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Messages that stand in a row, as lines or in one array, are one chat."""
    for is_one_chat, run in itertools.groupby(values, lambda each: _is_said(each[1])):
        if is_one_chat:
            places, messages = zip(*run, strict=True)
            yield places[0], list(messages)
        else:
            yield from run


def _is_said(value: Any) -> bool:
    return sharegpt.is_turn(value) or (is_message(value) and not value.keys() & set(_PROMPTS))


def _request(place: str, value: Any) -> Logged:
    body = _unwrapped(place, {"messages": value} if isinstance(value, list) else value)
    body = sharegpt.as_openai(place, body) if isinstance(body, dict) else body
    if not isinstance(body, dict) or not any(map(body.get, _PROMPTS)):
        kind = Foreign if isinstance(body, dict) else ValueError
        raise kind(f"{place} must be an object with 'input', 'messages' or 'prompt'")
    for name, expected, noun in (("tools", list, "a list"), ("cache_salt", str, "a string")):
        if not isinstance(body.get(name), expected | None):
            raise ValueError(f"{place}: '{name}' must be {noun}")
    reply = _reply(place, value.get("response") if isinstance(value, dict) else None)
    fields = {name: body.get(name) for name in Salted.model_fields}
    salt = Salted.model_construct(None, **fields).salt(share_users=False)
    logged = Logged(place, None, True, namespace=salt or "", reply=reply)
    if not (body.get("messages") or body.get("input")):
        return replace(logged, prompt=one_prompt(body["prompt"]), is_chat=False)
    protocol = Responses if body.get("input") else Messages if _is_anthropics(body) else Chat
    logged = replace(logged, given=body["messages"] if protocol is Chat else None)
    try:
        asked = protocol.model_validate(body).request()
    except (ValueError, Refusal) as error:
        if protocol is not Chat:
            raise ValueError(f"{place}: {_problem(error)}") from error
        messages, tools = chat_in(place, body, first=0)  # the library takes more than the server
        return replace(
            logged, prompt=_for_template(place, messages), tools=tools, refusal=_problem(error)
        )
    kept = {name: getattr(asked, name) for name in ("tools", "options", "reuse", "store")}
    return replace(logged, prompt=asked.messages, **kept)


def _is_anthropics(body: dict[str, Any]) -> bool:
    """A body with none of these marks means the same in both protocols."""

    def dicts(value: Any) -> list[dict[str, Any]]:
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    blocks = (block for each in dicts(body["messages"]) for block in dicts(each.get("content")))
    return (
        "system" in body
        or "thinking" in body
        or any("input_schema" in tool for tool in dicts(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return error.message if isinstance(error, Refusal) else str(error)


def _for_template(place: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    plain = []
    for index, message in enumerate(messages):
        try:
            plain.append(for_template(message))
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{place}: message {index} is not in OpenAI's form") from error
    return plain


def _reply(place: str, response: Any) -> str:
    match _unwrapped(place, response):
        case {"choices": [{"message": {"content": str(text)}} | {"text": str(text)}, *_]}:
            return text
        case str(text) | {"content": str(text)} | {"message": {"content": str(text)}}:
            return text
        case {"content": list(parts)} | {"output": [*_, {"content": list(parts)}]}:
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""


def _unwrapped(place: str, value: Any) -> Any:
    for name in _WRAPPERS:
        inner = value.get(name) if isinstance(value, dict) else None
        if isinstance(inner, str) and inner.lstrip().startswith("{"):
            inner = parse_json(f"{place}: '{name}'", inner)
        if isinstance(inner, dict):
            value = inner
    return value


def _turns(chat: Logged) -> Iterator[Logged]:
    """A whole conversation as the requests that it was made with."""
    for index, message in enumerate(chat.prompt):
        if index and message["role"] == "assistant":
            yield replace(chat, prompt=chat.prompt[:index], reply=str(message["content"]))
    if chat.prompt[-1]["role"] != "assistant":
        yield chat
