"""Reading prompts from text files, and chats from JSON and JSONL files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaprefix.replay.files import as_text, json_lines, parse_json


@dataclass(frozen=True)
class Entry:
    place: str  # the file, and the line or item
    prompt: str | list[Any]
    tools: Any = None


def read_entries(path: Path, *, as_system: bool) -> list[Entry]:
    """Raises `ValueError` with the place and the cause."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return [chat for place, value in json_lines(path) for chat in _chats(place, value)]
    text = as_text(str(path), path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if suffix == ".json":
        return list(_chats(str(path), parse_json(str(path), text)))
    return [Entry(str(path), [{"role": "system", "content": text}] if as_system else text)]


def _chats(place: str, value: Any) -> Iterator[Entry]:
    """A chat is a list of messages, or an object with `messages`. A file may list several."""
    if isinstance(value, list) and value and not _is_message(value[0]):
        yield from (_chat(f"{place}, item {n}", item) for n, item in enumerate(value, 1))
    else:
        yield _chat(place, value)


def _chat(place: str, value: Any) -> Entry:
    messages, tools = (
        (value.get("messages"), value.get("tools")) if isinstance(value, dict) else (value, None)
    )
    if not (isinstance(messages, list) and messages):
        raise ValueError(f"{place} must be a list of messages, or an object with one as 'messages'")
    for number, message in enumerate(messages, 1):
        if not _is_message(message):
            raise ValueError(f"{place}: message {number} must be an object with a 'role'")
    if not isinstance(tools, list | None):
        raise ValueError(f"{place}: 'tools' must be a list")
    return Entry(place, messages, tools)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
