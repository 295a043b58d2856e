"""Reading prompts from text files, and chats from JSON and JSONL files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaprefix.replay.files import as_text, chat_in, is_message, json_lines, parse_json


@dataclass(frozen=True)
class Entry:
    place: str  # the file, and the line or item
    prompt: str | list[Any]
    tools: Any = None


def read_text(path: Path) -> str:
    text = as_text(str(path), path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def read_entries(path: Path, *, as_system: bool) -> list[Entry]:
    """Raises `ValueError` with the place and the cause."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return [chat for place, value in json_lines(path) for chat in _chats(place, value)]
    text = read_text(path)
    if suffix == ".json":
        return list(_chats(str(path), parse_json(str(path), text)))
    return [Entry(str(path), [{"role": "system", "content": text}] if as_system else text)]


def _chats(place: str, value: Any) -> Iterator[Entry]:
    """A chat is a list of messages, or an object with `messages`. A file may list several."""
    items = {place: value}
    if isinstance(value, list) and value and not is_message(value[0]):
        items = {f"{place}, item {number}": item for number, item in enumerate(value, 1)}
    for where, item in items.items():
        yield Entry(where, *chat_in(where, item))


def read_object(option: str, text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(option, text), dict):
        raise ValueError(f"{option} must be a JSON object")
    return value
