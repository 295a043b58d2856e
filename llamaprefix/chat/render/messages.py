"""OpenAI's messages and prompts as `Llama` and its templates expect them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from llamaprefix.chat.events import Json, tool_call
from llamaprefix.chat.grammar.limits import is_too_deep
from llamaprefix.chat.render.media import place_of

# Ends arguments that the model spaced or ordered otherwise than its template would. A client that
# sends the text back unchanged then gets the tokens that are cached, and no state is needed.
AS_WRITTEN = " "

_ROLES = {"developer": "system", "function": "tool"}
_SPACE = re.compile(r"[\s,:]*")
# A coding agent opens its system prompt with this, and changes it on every request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;)*\s*")


class Written:
    """A JSON value that a template's `tojson` gives back as its `source`, and won't sort."""

    source: str | None = None


class _WrittenObject(Written, dict[str, Any]):
    pass


class _WrittenArray(Written, list[Any]):
    pass


def for_template(message: Mapping[str, Any]) -> Json:
    """With text for content, objects for arguments, and none of the older spellings.

    An image leaves a place in the text, and `images` has its URL by that place.
    """
    plain = {name: value for name, value in message.items() if value is not None}
    content, role = plain.get("content", plain.pop("refusal", "")), plain["role"]
    if isinstance(content, list):
        content, images = _joined(content)
        plain |= {"images": images} if images else {}
    if (role := _ROLES.get(role, role)) == "system" and isinstance(content, str):
        content = _BILLING_HEADER.sub("", content)
    if thought := plain.pop("reasoning", None):
        plain.setdefault("reasoning_content", thought)
    calls = list(plain.pop("tool_calls", ()))
    if function := plain.pop("function_call", None):
        calls.append(tool_call("", function["name"], function.get("arguments", "")))
    if calls:
        plain["tool_calls"] = list(map(_with_object, calls))
    return plain | {"role": role, "content": content}


def tool_for_template(tool: Mapping[str, Any]) -> Json:
    """The same whichever protocol or client it came by, so that they share a prefix."""
    function = tool["function"]
    named = {key: function[key] for key in ("name", "description") if function.get(key) is not None}
    parameters = function.get("parameters")
    parameters = {"type": "object", "properties": {}} if parameters is None else parameters
    return {"type": "function", "function": named | {"parameters": parameters}}


def one_prompt(prompt: Any) -> Any:
    """Some clients send a list of one prompt."""
    is_wrapped = isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list)
    return prompt[0] if is_wrapped else prompt


def _joined(parts: list[Json]) -> tuple[str, dict[str, str]]:
    """Two texts have a line break between them, and an image has none on either side."""
    texts, images, was_text = [], {}, False
    for part in parts:
        if part["type"] == "image_url":
            url = image["url"] if isinstance(image := part["image_url"], Mapping) else image
            texts.append(place_of(url))
            images[texts[-1]], was_text = url, False
        elif part["type"] in ("text", "refusal"):
            texts.append("\n" * was_text + part[part["type"]])
            was_text = True
    return "".join(texts), images


def _with_object(call: Json) -> Json:
    """Templates iterate over a call's arguments, or would quote them a second time."""
    if custom := call.get("custom"):
        return tool_call(call.get("id", ""), custom["name"], {"input": custom["input"]})
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        text = call["function"].get("arguments", "")
        if isinstance(text, str) and isinstance(arguments := json.loads(text or "{}"), dict):
            if is_too_deep(arguments):
                return call
            arguments = _as_written(text) if text.endswith(f"}}{AS_WRITTEN}") else arguments
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _as_written(text: str) -> Json:
    """The object, and each of its values, knows its own text. `text` must be valid."""
    decode = json.JSONDecoder(object_pairs_hook=_WrittenObject).raw_decode
    arguments, items = _WrittenObject(), []
    arguments.source = text = text.strip()
    end = 1
    while (start := _SPACE.match(text, end).end()) < len(text) - 1:  # type: ignore[union-attr]
        item, end = decode(text, start)
        if isinstance(item := _WrittenArray(item) if type(item) is list else item, Written):
            item.source = text[start:end]
        items.append(item)
    arguments.update(zip(items[::2], items[1::2], strict=True))
    return arguments
