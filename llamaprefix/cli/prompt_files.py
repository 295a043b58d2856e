"""Reading prompts from text files, and chats from JSON and JSONL files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Entry:
    place: str  # the file, and the line or item
    prompt: str | list[Any]
    tools: Any = None


def read_entries(path: Path, *, as_system: bool) -> list[Entry]:
    """Raises `ValueError` with the place and the cause."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8")
    suffix = path.suffix.lower()
    if suffix == ".json":
        return list(_chats(str(path), _parse(str(path), text)))
    if suffix in (".jsonl", ".ndjson"):
        lines = {
            f"{path}, line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()
        }
        return [
            chat for place, line in lines.items() for chat in _chats(place, _parse(place, line))
        ]
    return [Entry(str(path), [{"role": "system", "content": text}] if as_system else text)]


def _parse(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError(f"{place} is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from error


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
