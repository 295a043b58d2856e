"""Tool calls in OpenAI's shape, from what the model wrote.

Upstream's template handler makes a call only when a tool is named. Otherwise a model writes its
calls as text: here, as `{"name": ..., "arguments": ...}`, bare or between <tool_call> tags.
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


def schema_of_any_call(tools: list[Json]) -> Json:
    functions = [tool["function"] for tool in tools]
    calls = [
        {
            "properties": {"name": {"const": each["name"]}, "arguments": _rebased(each, index)},
            "required": ["name", "arguments"],
        }
        for index, each in enumerate(functions)
    ]
    definitions = {
        f"{index}-{name}": _prefix_refs(schema, index)
        for index, each in enumerate(functions)
        for name, schema in each["parameters"].get("$defs", {}).items()
    }
    return {"anyOf": calls, "$defs": definitions}


def _rebased(function: Json, index: int) -> Any:
    return _prefix_refs({k: v for k, v in function["parameters"].items() if k != "$defs"}, index)


def _prefix_refs(schema: Any, index: int) -> Any:
    return json.loads(json.dumps(schema).replace('"#/$defs/', f'"#/$defs/{index}-'))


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
    text, sent, begun = "", 0, set()
    for chunk in chunks:
        choice = chunk["choices"][0]
        delta = choice["delta"] = {k: v for k, v in choice["delta"].items() if v is not None}
        delta.pop("function_call", None)
        for call in delta.get("tool_calls", ()):  # clients join these, and upstream repeats them
            if call["index"] in begun:
                for repeated in ("id", "type"):
                    call.pop(repeated, None)
                call["function"].pop("name", None)
            begun.add(call["index"])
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
        if delta or choice["finish_reason"]:
            yield chunk


def _surely_text(text: str) -> int:
    if text.lstrip()[:1] in ("", "{"):
        return 0
    if (start := text.find(_OPEN)) >= 0:
        return start
    start = text.rfind("<", -len(_OPEN))
    return start if start >= 0 and _OPEN.startswith(text[start:]) else len(text)
