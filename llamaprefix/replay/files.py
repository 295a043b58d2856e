"""Reading JSON as people save it. Every error is a `ValueError` with the place and the cause."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import ijson  # type: ignore[import-untyped]

MOST_LINE_BYTES = 64 * 1024**2
_HEAD_BYTES = 4096
_MOST_NESTING = 256
_OPENS_MANY_LINES = re.compile(rb"\s*\[[ \t]*[\r\n]")
_OPENS_JSON = re.compile(r"\s*(\{|\[\s*[\[{])")

OnError = Callable[[ValueError], None]


def stop_at(error: ValueError) -> None:
    raise error


class Foreign(ValueError):
    """An entry of a log is of some other kind, and is no damaged one of ours."""


def json_values(path: Path, on_error: OnError = stop_at) -> Iterator[tuple[str, Any]]:
    """The place and the value of each line, or of each item of an array, one at a time.

    In a .json, a value may have many lines. "-" is the standard input. If `on_error` returns,
    the bad line is passed over.
    """
    is_stdin = str(path) == "-"
    with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as source:
        name, head = "stdin" if is_stdin else str(path), source.read(_HEAD_BYTES)
        body = head.removeprefix(codecs.BOM_UTF8)
        file = io.BufferedReader(_Joined(body, source))
        if path.suffix.lower() == ".json" or _OPENS_MANY_LINES.match(body):
            as_text(name, body[:2])
            yield from _items(file, name, is_array=body.lstrip().startswith(b"["))
        else:
            yield from _lines(file, name, on_error)


class _Joined(io.RawIOBase):
    """A stream with its head put back, since a pipe can't seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _lines(file: BinaryIO, name: str, on_error: OnError) -> Iterator[tuple[str, Any]]:
    is_empty = True
    for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_BYTES + 1), b""), 1):
        place = f"{name}, line {number}"
        if len(line) > MOST_LINE_BYTES:
            raise ValueError(f"{place} is longer than {MOST_LINE_BYTES:,} bytes")
        for part in filter(bytes.strip, line.removeprefix(codecs.BOM_UTF8).split(b"\r")):
            is_empty, text = False, None
            try:
                value = parse_json(place, text := as_text(place, part))
            except ValueError as error:
                is_prose = text is not None and not _OPENS_JSON.match(text)
                on_error(Foreign(str(error)) if is_prose else error)
            else:
                yield place, value
    if is_empty:
        raise ValueError(f"{name} is empty")


def _items(
    file: io.BufferedReader[_Joined], name: str, *, is_array: bool
) -> Iterator[tuple[str, Any]]:
    number = 0
    try:
        values = _values_at(file, depth=int(is_array))
        for number, value in enumerate(values if file.peek().strip() else (), 1):
            yield f"{name}, item {number}", json.loads(json.dumps(value, default=float))
    except RecursionError as error:
        raise ValueError(f"{name}, item {number + 1} is nested too deeply") from error
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{name}, item {number + 1} is not valid JSON: {cause}") from error
    if not number:
        raise ValueError(f"{name} is empty")


def _values_at(file: BinaryIO, depth: int) -> Iterator[Any]:
    """`ijson.items` would take memory by the square of the nesting."""
    level, builder = 0, ijson.ObjectBuilder()
    for event, value in ijson.basic_parse(file, multiple_values=True):  # use_float refuses 2**63
        level -= event.startswith("end_")
        if is_inside := level >= depth:
            builder.event(event, value)
        level += event.startswith("start_")
        if level > _MOST_NESTING:
            raise RecursionError
        if is_inside and level == depth:
            yield builder.value
            builder = ijson.ObjectBuilder()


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
