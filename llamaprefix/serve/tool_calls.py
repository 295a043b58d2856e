"""Tool calls in OpenAI's shape, from what the model wrote.

A model writes its calls as text. We read `{"name": ..., "arguments": ...}`, bare or between
<tool_call> tags, and a call that the client demands is held to the bare form.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

_OPEN = "<tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)

Json = dict[str, Any]


def schema_of_a_call(functions: list[Json]) -> Json:
    calls = []
    for index, function in enumerate(functions):
        place = f"#/anyOf/{index}/properties/arguments"  # where its own references now start
        moved = json.dumps(function["parameters"]).replace('"$ref": "#', f'"$ref": "{place}')
        arguments = {"type": "object"} | json.loads(moved)
        if "properties" in arguments:
            arguments.setdefault("additionalProperties", False)
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    return {"anyOf": calls}


def parse(text: str, names: set[str]) -> tuple[str, list[Json]]:
    """The text before the calls, and the calls. Unless all are valid, it is all text."""
    before = text.partition(_OPEN)[0] if _OPEN in text else ""
    calls = []
    for written in _TAGGED.findall(text) or [text]:
        try:
            call = json.loads(written)
            name, arguments = call["name"], call.get("arguments", call.get("parameters"))
            if name not in names or not isinstance(arguments, dict):
                return text, []
        except (ValueError, TypeError, KeyError, RecursionError):
            return text, []
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        calls.append({"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function})
    return before, calls


def in_reply(reply: Json, names: set[str]) -> Json:
    choice = reply["choices"][0]
    text, calls = parse(choice["message"].get("content") or "", names)
    if calls:
        choice["message"] |= {"content": text or None, "tool_calls": calls}
        choice["finish_reason"] = "tool_calls"
    return reply


def in_stream(chunks: Iterable[Json], names: set[str]) -> Iterator[Json]:
    """Text that may turn out to be a call is held back until the end."""
    text, sent = "", 0
    for chunk in chunks:
        choice = chunk["choices"][0]
        delta = choice["delta"]
        text += delta.pop("content", "")
        ready = _surely_text(text)
        if choice["finish_reason"] is not None:
            before, calls = parse(text, names)
            ready = len(before)
            if calls:
                delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
                choice["finish_reason"] = "tool_calls"
        if ready > sent:
            delta["content"], sent = text[sent:ready], ready
        if delta or choice["finish_reason"] or choice["logprobs"]:
            yield chunk


def _surely_text(text: str) -> int:
    if text.lstrip()[:1] in ("", "{"):
        return 0
    if (start := text.find(_OPEN)) >= 0:
        return start
    start = text.rfind("<", -len(_OPEN))
    return start if start >= 0 and _OPEN.startswith(text[start:]) else len(text)
