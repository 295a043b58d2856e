"""Finding a chat's messages and tools in the text that a template made of them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_PROBE = 32  # characters


@dataclass(frozen=True)
class Chat:
    messages: Sequence[object] = ()
    tools: Any = None
    dropped: tuple[int, ...] = ()  # the indices of messages that were trimmed off


def field_of(message: object, name: str) -> object:
    """Templates also take objects, such as those of OpenAI's client."""
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def content_of(message: object) -> str:
    content = field_of(message, "content")
    if isinstance(content, list):
        content = "\n".join(str(p.get("text", "")) for p in content if isinstance(p, Mapping))
    return content.strip() if isinstance(content, str) else ""


def message_at(chat: Chat, text: str, offset: int) -> int | None:
    """The index of the message whose markup or content has `offset`, as far as it can be told."""
    position, unseen, dropped = 0, None, set(chat.dropped)
    for index, message in enumerate(chat.messages):
        if index in dropped:
            continue
        if (found := _find(content_of(message), text, position)) is None:
            unseen = index if unseen is None else unseen  # such as a tool call
            continue
        start, position = found
        if offset <= position:
            return index if unseen is None or offset >= start else unseen
        unseen = None
    return unseen


def _find(content: str, text: str, position: int) -> tuple[int, int] | None:
    """A template may drop the start of a message, as it does a think block."""
    for part in (content, content.rpartition(">")[2].strip()[-_PROBE:]):
        if part and (start := text.find(part, position)) >= 0:
            return start, start + len(part)
    return None


def was_written(message: object, text: str) -> bool:
    """Whether the model wrote this reply in `text`, and not another."""
    return content_of(message)[-_PROBE:] in text


def are_tools_reordered(chat: Chat, ours: str, theirs: str) -> bool:
    tools = [tool for tool in chat.tools or () if isinstance(tool, Mapping)]
    functions = [f for tool in tools if isinstance(f := tool.get("function", tool), Mapping)]
    names = {str(function["name"]) for function in functions if function.get("name")}
    if len(names) < 2:
        return False
    pattern = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, names))})(?![\w-])")
    a, b = (list(dict.fromkeys(pattern.findall(text))) for text in (ours, theirs))
    return a != b and set(a) == set(b)
