"""ShareGPT's form of a chat, as OpenAI's."""

from __future__ import annotations

import json
from typing import Any

from llamaprefix.chat.events import Json, tool_call
from llamaprefix.replay.files import parse_json

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("from"), str) and "value" in value


def as_openai(place: str, body: Json) -> Json:
    """Any other body comes back as it is."""
    turns = body.get("conversations") or body.get("conversation") or body.get("messages")
    if not isinstance(turns, list) or not ("messages" not in body or any(map(is_turn, turns))):
        return body
    rules = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    messages = [_message(place, turn) if is_turn(turn) else turn for turn in turns]
    tools = body.get("tools") or None
    if isinstance(tools, str):
        tools = parse_json(f"{place}: 'tools'", tools)
    if isinstance(tools, list):
        bare = (isinstance(tool, dict) and "function" not in tool for tool in tools)
        tools = [
            {"type": "function", "function": t} if b else t
            for t, b in zip(tools, bare, strict=True)
        ]
    return {"messages": rules + messages, "tools": tools}


def _message(place: str, turn: Json) -> Json:
    speaker = turn["from"].strip().lower()
    if speaker in _ROLES:
        return {"role": _ROLES[speaker], "content": turn["value"]}
    match speaker == "function_call" and parse_json(f"{place}: a call", str(turn["value"])):
        case {"name": str(name), "arguments": arguments}:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            return {"role": "assistant", "tool_calls": [tool_call("", name, text)]}
    raise ValueError(f"{place}: a turn from {turn['from']!r} is no message or call")
