"""Finding a chat's messages and tools in the text that a template made of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_PROBE, _TOOL_MARKUP = 32, 64  # characters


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


class Place(NamedTuple):
    message: int | None
    start: int  # of the message's content in the text


def message_at(chat: Chat, text: str, offset: int) -> Place:
    """The message whose markup or content has `offset`, as far as it can be told."""
    unseen = None
    for index, found in _contents(chat, text):
        if found is None:
            unseen = index if unseen is None else unseen  # such as a tool call
        elif offset > found[1]:
            unseen = None
        elif unseen is None or offset >= found[0]:
            return Place(index, found[0])
        else:
            break
    return Place(unseen, offset)


def _contents(chat: Chat, text: str) -> Iterator[tuple[int, tuple[int, int] | None]]:
    position, dropped = 0, set(chat.dropped)
    for index, message in enumerate(chat.messages):
        if index not in dropped:
            found = _find(content_of(message), text, position)
            position = found[1] if found else position
            yield index, found


def _find(content: str, text: str, position: int) -> tuple[int, int] | None:
    """A template may drop the start of a message, as it does a think block."""
    for part in (content, content.rpartition(">")[2].strip()[-_PROBE:]):
        if part and (start := text.find(part, position)) >= 0:
            return start, start + len(part)
    return None


def was_written(message: object, text: str) -> bool:
    """Whether the model wrote this reply in `text`, and not another."""
    content = content_of(message)
    return bool(content) and content[-_PROBE:] in text


def are_tools_reordered(chat: Chat, ours: str, theirs: str) -> bool:
    a, b = (list(_tool_positions(chat, text)) for text in (ours, theirs))
    return a != b and set(a) == set(b)


def is_in_tools(chat: Chat, text: str, offset: int) -> bool:
    """Whether `offset` is in the list of tools, or at its edge."""
    contents = [found for _, found in _contents(chat, text) if found]
    if any(start <= offset <= end for start, end in contents):
        return False
    left = max((end for _, end in contents if end < offset), default=0)
    right = min((start for start, _ in contents if start > offset), default=len(text))
    functions, positions = _functions(chat), _tool_positions(chat, text[left:right])
    return len(positions) == len(functions) and any(
        -_TOOL_MARKUP <= offset - left - at <= len(str(functions[name])) + _TOOL_MARKUP
        for name, at in positions.items()
    )


def _functions(chat: Chat) -> dict[str, Mapping[str, Any]]:
    tools = (tool.get("function", tool) for tool in chat.tools or () if isinstance(tool, Mapping))
    return {str(f["name"]): f for f in tools if isinstance(f, Mapping) and f.get("name")}


def _tool_positions(chat: Chat, text: str) -> dict[str, int]:
    """Where each tool is first named, in that order."""
    positions: dict[str, int] = {}
    if names := "|".join(map(re.escape, _functions(chat))):
        for found in re.finditer(rf"(?<![\w-])(?:{names})(?![\w-])", text):
            positions.setdefault(found[0], found.start())
    return positions
