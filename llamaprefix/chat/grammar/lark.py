"""Writing a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
from collections.abc import Iterable

from llamaprefix.chat.events import Json
from llamaprefix.chat.parse.markers import Marker, Slot

ANY_TEXT = "/(?s:.*)/"
_SLOTS = {
    Slot.ID: "/[a-zA-Z0-9]{9}/",
    Slot.LATE_ID: "/[a-zA-Z0-9]{9}/",
    Slot.NUMBER: "/[0-9]{1,4}/",
    Slot.KEY: "/[a-zA-Z0-9_-]{1,64}/",
}


class Lark:
    """Collects rules. Equal rules get one name, since llguidance can't tell equal lexemes apart."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        # Forcing would hold a model to one way of splitting the text into tokens.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def rule(self, body: str, attribute: str = "") -> str:
        name, is_new = self.reserve((body, attribute))
        return self.define(name, body, attribute) if is_new else name

    def reserve(self, key: object) -> tuple[str, bool]:
        """A name for a rule that may refer to itself, and whether it is still to be defined."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str, attribute: str = "") -> str:
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(bodies)))

    def until(self, text: str, end: str) -> str:
        """One lexeme, which stops the first time that it matches."""
        return self.rule(f"{text} {end}", "[lazy]")

    def json(self, schema: Json, separators: tuple[str, str], *, is_strict: bool) -> str:
        layout = {
            "whitespace_flexible": False,  # or a reply could be white space without end
            "item_separator": separators[0],
            "key_separator": separators[1],
            "coerce_one_of": True,
            "lenient": not is_strict,
        }
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': layout})}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def written(marker: Marker, name: str = "") -> str:
    """Just as the template writes it, with `name` for its tool."""
    terms: list[str] = []
    text = ""
    for part in marker.parts():
        if isinstance(part, Slot) and part in _SLOTS:
            terms, text = [*terms, *([literal(text)] if text else []), _SLOTS[part]], ""
        else:
            text += name if isinstance(part, Slot) else part
    return " ".join([*terms, literal(text)] if text or not terms else terms)


def loosely(marker: Marker, name: str = "") -> str:
    """As the parser would find it, with any white space between its atoms."""
    atoms = (written(Marker((atom,), ("", "")), name) for atom in marker.atoms)
    return r" /\s{0,8}/ ".join(atoms)
