"""Values as models write them: JSON, Python's literals, or JSON with a quote of the model's own."""

from __future__ import annotations

import ast
import json
import re
from typing import Any, NoReturn

_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRINGS = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_BARE = re.compile(r"[\w.+-]*")


class Scanner:
    """Finds the end of one value, in text that comes in pieces. It checks no more than nesting."""

    def __init__(self, quote: str | None = None) -> None:
        self.is_done = False
        self._quote = quote
        own = f"{re.escape(quote)}|" if quote else ""
        self._marks = re.compile(own + r"""\\.|["'{}\[\]]""", re.DOTALL)
        self._first = ""
        self._depth = 0
        self._open_quote: str | None = None

    def scan(self, text: str, at: int, *, is_whole: bool) -> int:
        """How far the value surely reaches. Call it again from there, until `is_done`."""
        self._first = self._first or text[at : at + 1]
        if not self._first.startswith(("{", "[", '"', "'")):
            end = _BARE.match(text, at).end()  # type: ignore[union-attr]
            self.is_done = is_whole or end < len(text)
            return end
        starts = [self._quote[:n] for n in range(1, len(self._quote))] if self._quote else []
        held = max((len(each) for each in starts if text.endswith(each, at)), default=0)
        end = len(text) - (0 if is_whole else held)  # what follows may become the model's quote
        while found := self._marks.search(text, at, end):
            mark, at = found[0], found.end()
            if mark[0] == "\\":  # which is no escape between the model's own quotes
                at -= self._open_quote is not None and self._open_quote == self._quote
            elif self._open_quote is not None:
                self._open_quote = None if mark == self._open_quote else self._open_quote
            elif mark in "{[]}":
                self._depth += 1 if mark in "{[" else -1
            else:
                self._open_quote = mark
            if self._depth <= 0 and self._open_quote is None:
                self.is_done = True
                return at
        return end - (not is_whole and text.endswith("\\", at, end))


def loads(text: str) -> Any:
    """Strict JSON. Anything else is a ValueError."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def as_json(text: str, quote: str | None = None) -> str:
    """`text` itself if it is JSON, or else the same value as JSON. It may raise a ValueError."""
    try:
        loads(text)
    except ValueError:
        own = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if quote else ""
        words = r"(?P<word>[^\s\"'<{}\[\],:]++)(?P<colon>\s*+:)?|(?P<stray>[\"'<])"
        tokens = re.compile(f"{own}(?P<string>{_STRINGS})|{words}", re.DOTALL)
        return json.dumps(loads(tokens.sub(_json_token, text)), ensure_ascii=False)
    return text.strip()


def _json_token(found: re.Match[str]) -> str:
    if (raw := found.groupdict().get("raw")) is not None:
        return json.dumps(raw)
    if found["stray"]:
        raise ValueError("a string is not closed")
    if found["string"]:
        return _json_string(found[0])
    return f"{json.dumps(found['word'])}:" if found["colon"] else _WORDS.get(found[0], found[0])


def _json_string(literal: str) -> str:
    def unescaped(escape: re.Match[str]) -> str:
        try:
            return str(ast.literal_eval(f"'{escape[0]}'"))
        except SyntaxError as error:
            raise ValueError("a bad escape") from error

    known = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
    return json.dumps(re.sub(known, unescaped, literal[1:-1]))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
