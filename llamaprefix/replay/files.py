"""Reading JSON as people save it. Every error is a `ValueError` with the place and the cause."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson  # type: ignore[import-untyped]

MOST_LINE_BYTES = 64 * 1024**2


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """The place and the value of each line that is not blank, one at a time."""
    count = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_BYTES + 1), b""), 1):
            place = f"{path}, line {number}"
            if len(line) > MOST_LINE_BYTES:
                raise ValueError(f"{place} is longer than {MOST_LINE_BYTES:,} bytes")
            for part in as_text(place, line).split("\r"):  # a lone CR ends a line too
                if part.strip():
                    count += 1
                    yield place, parse_json(place, part)
    if not count:
        raise ValueError(f"{path} is empty")


def json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """As `json_lines`, but a file may also be an array, and a .json have values of many lines."""
    with path.open("rb") as file:
        opens_array = file.readline(64).removeprefix(codecs.BOM_UTF8).strip() == b"["
    if path.suffix.lower() != ".json" and not opens_array:
        yield from json_lines(path)
        return
    number = 0
    with path.open("rb") as file:
        head = file.read(4096)
        as_text(str(path), head[:3] if head.startswith(codecs.BOM_UTF8) else head[:2])
        body = head.removeprefix(codecs.BOM_UTF8)
        file.seek(len(head) - len(body))
        prefix = "item" if body.lstrip().startswith(b"[") else ""
        try:
            values = ijson.items(file, prefix, multiple_values=True)  # use_float refuses 2**63
            for number, value in enumerate(values if body.strip() else (), 1):
                yield f"{path}, item {number}", json.loads(json.dumps(value, default=float))
        except (ijson.JSONError, ValueError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{path}, item {number + 1} is not valid JSON: {cause}") from error
    if not number:
        raise ValueError(f"{path} is empty")


def as_text(place: str, data: bytes) -> str:
    if b"\0" in data:
        raise ValueError(f"{place} has NUL bytes, as UTF-16 and gzip do; save it as UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{place} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def parse_json(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError(f"{place} is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from error


def chat_in(
    place: str, value: Any, first: int = 1
) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """The messages and tools of a chat: a list of messages, or an object with `messages`.

    An error numbers the messages from `first`.
    """
    body = value if isinstance(value, dict) else {"messages": value}
    messages, tools = body.get("messages"), body.get("tools")
    if not (isinstance(messages, list) and messages):
        raise ValueError(f"{place} must be a list of messages, or an object with one as 'messages'")
    for number, message in enumerate(messages, first):
        if not is_message(message):
            raise ValueError(f"{place}: message {number} must be an object with a 'role'")
    if not isinstance(tools, list | None):
        raise ValueError(f"{place}: 'tools' must be a list")
    return messages, tools


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
