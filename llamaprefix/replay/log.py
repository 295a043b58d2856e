"""A log of OpenAI-style requests, read one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamaprefix.chat.messages import for_template, one_prompt
from llamaprefix.replay.files import chat_in, json_values, parse_json

_WRAPPERS = ("request", "body")


@dataclass(frozen=True)
class Logged:
    place: str
    prompt: Any  # messages, text or ids
    is_chat: bool
    tools: Any = None
    namespace: str = ""
    reply: str = ""  # if the log has it


def read_log(path: Path, *, transcripts: bool) -> Iterator[Logged]:
    """Raises `ValueError` with the place and the cause."""
    for place, value in json_values(path):
        request = _request(place, value)
        yield from _turns(request) if transcripts and request.is_chat else [request]


def _request(place: str, value: Any) -> Logged:
    body = _unwrapped(place, {"messages": value} if isinstance(value, list) else value)
    if not isinstance(body, dict) or not (body.get("messages") or body.get("prompt")):
        raise ValueError(f"{place} must be an object with 'messages' or 'prompt'")
    for name, kind, noun in (("tools", list, "a list"), ("cache_salt", str, "a string")):
        if not isinstance(body.get(name), kind | None):
            raise ValueError(f"{place}: '{name}' must be {noun}")
    prompt, tools = one_prompt(body.get("prompt")), None
    if is_chat := bool(body.get("messages")):
        messages, tools = chat_in(place, body, first=0)  # as a diagnosis numbers them
        prompt = _for_template(place, messages)
    namespace = body.get("cache_salt") or ""
    response = value.get("response") if isinstance(value, dict) else None
    return Logged(place, prompt, is_chat, tools, namespace, _reply(place, response))


def _for_template(place: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    plain = []
    for index, message in enumerate(messages):
        try:
            plain.append(for_template(message))
        except (TypeError, KeyError) as error:
            raise ValueError(f"{place}: message {index} is not in OpenAI's form") from error
    return plain


def _reply(place: str, response: Any) -> str:
    match _unwrapped(place, response):
        case {"choices": [{"message": {"content": str(text)}} | {"text": str(text)}, *_]}:
            return text
        case str(text) | {"content": str(text)} | {"message": {"content": str(text)}}:
            return text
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
