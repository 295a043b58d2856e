"""Reading a call's arguments as they come, in the model's own form, and passing them on as JSON."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable

from llamaprefix.chat.events import Json
from llamaprefix.chat.grammar import schemas
from llamaprefix.chat.parse import literals
from llamaprefix.chat.parse.cursor import Cursor, Markers, NeedsMore
from llamaprefix.chat.parse.markers import Marker, Slot
from llamaprefix.chat.parse.syntax import CallForm, Keyed
from llamaprefix.chat.render.messages import AS_WRITTEN

_KEY = Marker((Slot.KEY,), ("", ""))
_STRINGS = ("string", "lines")


class ArgumentReader:
    """Reads one call's arguments from the parser's cursor, and gives `emit` their JSON in parts."""

    def __init__(
        self, cursor: Cursor, form: CallForm, schema: Json, emit: Callable[[str], None]
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._schema = schema
        self._emit = emit
        self._sent: list[str] = []
        self._scanner = literals.Scanner()
        self._kind: str | None = None  # of the value that is being read, as in `Keyed.values`
        self._types: set[str] = set()  # that it may have
        self._unsent: list[str] = []

    def read(self) -> bool:
        """Whether they are whole and well formed. After `NeedsMore`, call it again."""
        try:
            keyed = self._form.keyed
            is_whole = self._read_keyed(keyed) if keyed else self._read_json()
            arguments = literals.loads(text := "".join(self._sent))
        except ValueError:
            return False
        if is_whole and text != self._form.dumps(arguments):
            self._emit(AS_WRITTEN)
        return is_whole

    def _send(self, text: str) -> None:
        if text:
            self._sent.append(text)
            self._emit(text)

    def _read_json(self) -> bool:
        cursor = self._cursor
        if not self._sent:
            cursor.skip_space()
            if not cursor.text.startswith("{", cursor.at):
                return False
        return self._scan(self._send)

    def _scan(self, emit: Callable[[str], None]) -> bool:
        cursor, scanner = self._cursor, self._scanner
        if not scanner.is_done:
            emit(cursor.take(scanner.scan(cursor.text, cursor.at, is_whole=cursor.is_whole)))
        if not (scanner.is_done or cursor.is_whole):
            raise NeedsMore
        return scanner.is_done

    def _read_keyed(self, keyed: Keyed) -> bool:
        cursor = self._cursor
        while True:
            markers = _markers_after(keyed, self._kind)
            if self._kind is None:
                found = cursor.peek(markers)
            elif self._kind in _STRINGS:
                last = None if cursor.is_cut_short else (keyed.values[self._kind].to_end, None)
                found = cursor.read_until(markers, self._add_text, last)
            else:
                if not self._unsent:
                    cursor.skip_space()
                found = cursor.peek(markers) if self._scan(self._unsent.append) else None
            if found is None:
                return False
            if self._kind is not None:
                self._send(self._rest_of_value(keyed))
            if (kind := cursor.accept(found)) is None:
                self._send("}" if self._sent else "{}")
                return True
            self._open_value(keyed, found.fills[Slot.KEY], kind)

    def _open_value(self, keyed: Keyed, key: str, kind: str) -> None:
        self._kind, self._unsent, self._scanner = kind, [], literals.Scanner(keyed.quote)
        if keyed.is_typed or kind == "lines":
            self._types = {"string"} if kind in _STRINGS else set(schemas.TYPES)
        else:
            schema = schemas.properties(self._schema, self._schema).get(key)
            self._types = {name for name, _ in schemas.alternatives(schema, self._schema)}
        quote = '"' if self._types == {"string"} else ""
        self._send(f"{', ' if self._sent else '{'}{_dumps(key)}: {quote}")

    def _add_text(self, text: str) -> None:
        if self._types == {"string"}:
            self._send(_dumps(text)[1:-1])
        else:
            self._unsent.append(text)

    def _rest_of_value(self, keyed: Keyed) -> str:
        """Text that could be a string or another value is the other, if the schema allows it."""
        if self._types == {"string"}:
            return '"'
        text = "".join(self._unsent)
        if self._kind not in _STRINGS:
            return literals.as_json(text, keyed.quote)
        with contextlib.suppress(ValueError):
            found = schemas.type_of(literals.loads(value := literals.as_json(text)))
            if found != "string" and (found in self._types or "string" not in self._types):
                return value
        return _dumps(text)


@functools.lru_cache(maxsize=64)
def _markers_after(keyed: Keyed, kind: str | None) -> Markers[str | None]:
    """Those that end a value of that kind. Each means the next value's kind, or None for no more.

    A value ends only where all of one follows, so it may hold its own closing tag as text.
    """
    to_next, to_end = (keyed.first, keyed.empty) if kind is None else keyed.values[kind][1:]
    nexts = [(to_next + _KEY + value.opening, name) for name, value in keyed.values.items()]
    return Markers([*nexts, (to_end, None)])


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
