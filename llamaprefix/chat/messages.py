"""OpenAI's messages and prompts as `Llama` and its templates expect them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in message.items() if value is not None}
    content = plain.get("content", "")
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if part["type"] == "text")
    if "tool_calls" in plain:
        plain["tool_calls"] = [_with_object(call) for call in plain["tool_calls"]]
    role = "system" if plain["role"] == "developer" else plain["role"]
    return plain | {"role": role, "content": content}


def one_prompt(prompt: Any) -> Any:
    """Some clients send a list of one prompt."""
    is_wrapped = isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list)
    return prompt[0] if is_wrapped else prompt


def _with_object(call: dict[str, Any]) -> dict[str, Any]:
    """Templates iterate over a call's arguments, or would quote them a second time."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call
