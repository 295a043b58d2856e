"""The grammar of one tool's arguments, in the model's own form."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from llamaprefix.chat.events import Json
from llamaprefix.chat.grammar import schemas
from llamaprefix.chat.grammar.lark import ANY_TEXT, Lark, literal, written
from llamaprefix.chat.parse.markers import Marker, Slot
from llamaprefix.chat.parse.syntax import CallForm, Keyed, Value

_PYTHON_WORDS = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}


class ArgumentGrammar:
    """Adds the rules for one schema to `lark`. JSON values are left to llguidance."""

    def __init__(self, lark: Lark, form: CallForm, schema: Json, *, is_strict: bool) -> None:
        self._lark = lark
        self._form = form
        self._root = {"type": "object"} | schema
        self._is_strict = is_strict
        if "properties" in schema:
            self._root.setdefault("additionalProperties", False)

    def rule(self) -> str:
        keyed = self._form.keyed
        return self._json(self._root) if keyed is None else self._object(self._root, keyed)

    def _json(self, schema: Json) -> str:
        shared = {name: self._root[name] for name in ("$defs", "definitions") if name in self._root}
        return self._lark.json(shared | schema, self._form.separators, is_strict=self._is_strict)

    def _object(self, schema: Json, keyed: Keyed) -> str:
        """The properties come in one order, and those that aren't required may be left out."""
        known = schemas.properties(schema, self._root)
        if not known and schema.get("additionalProperties") is not False:
            return self._any_object(schema, keyed)
        required = schema.get("required") or ()
        rest, may_end = None, True
        for key in reversed(sorted(known) if self._form.sorts_keys else list(known)):
            item = self._item(literal(key), known[key], keyed, rest, may_end=may_end)
            rest = item if key in required or rest is None else f"{item} | {rest}"
            rest, may_end = self._lark.rule(rest), may_end and key not in required
        some = [f"{written(keyed.first)} {rest}"] if rest else []
        return self._lark.either([*some, *([written(keyed.empty)] if may_end else [])])

    def _any_object(self, schema: Json, keyed: Keyed) -> str:
        values = schema.get("additionalProperties")
        name, is_new = self._lark.reserve(("any", id(self), keyed.first, json.dumps(values)))
        if is_new:
            key = written(Marker((Slot.KEY,), ("", "")))
            self._lark.define(name, self._item(key, values, keyed, name, may_end=True))
        return self._lark.either([f"{written(keyed.first)} {name}", written(keyed.empty)])

    def _item(self, key: str, schema: Any, keyed: Keyed, rest: str | None, *, may_end: bool) -> str:
        """A key and its value, and then either `rest` or the end."""
        choices = []
        for kind, each in schemas.alternatives(schema, self._root):
            value = keyed.values[kind]
            closer = value.to_end.head(1) if kind == "string" else Marker()
            endings = [f"{written(value.to_next.tail(len(closer)))} {rest}"] if rest else []
            endings += [written(value.to_end.tail(len(closer)))] if may_end else []
            body = self._string(each, closer) if closer else self._value(kind, each, keyed)
            choices.append(f"{written(value.opening)} {body} {self._lark.either(endings)}")
        return f"{key} {self._lark.either(choices)}"

    def _string(self, schema: Json, closer: Marker) -> str:
        """Plain text, with the `closer` that ends it."""
        from llguidance import regex_to_lark

        if (choices := schemas.choices(schema)) is not None:
            texts = (literal(f"{each}{closer}") for each in choices if isinstance(each, str))
            return self._lark.either(texts)
        limits = []
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            limits.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            before, after = pattern.startswith("^"), pattern.endswith("$")
            limits.append(f"({ANY_TEXT * (not before)} /{inner}/ {ANY_TEXT * (not after)})")
        if limits:
            limits.append(f"~({ANY_TEXT} {literal(str(closer).strip())} {ANY_TEXT})")
        return self._lark.until(f"({' & '.join(limits) or ANY_TEXT})", written(closer))

    def _value(self, kind: str, schema: Json, keyed: Keyed) -> str:
        if keyed.quote is None or kind not in ("array", "object"):
            is_free = schemas.choices(schema) is None
            return self._lark.either([self._json(schema), *_PYTHON_WORDS.get(kind, ()) * is_free])
        name, is_new = self._lark.reserve((id(self), json.dumps(schema)))
        if is_new:
            nested = _nested_form(keyed.quote)
            is_object = kind == "object"
            self._lark.define(name, (self._object if is_object else self._array)(schema, nested))
        return name

    def _array(self, schema: Json, nested: Keyed) -> str:
        def items() -> Iterator[str]:
            quote = Marker.of(nested.quote or "")
            for kind, each in schemas.alternatives(schema.get("items"), self._root):
                if kind == "string":
                    yield f"{written(quote)} {self._string(each, quote)}"
                else:
                    yield self._value(kind, each, nested)

        item, least = self._lark.either(items()), int(schema.get("minItems", 0))
        most = max(1, int(schema["maxItems"])) - 1 if "maxItems" in schema else ""
        more = "" if most == 0 else f'("," {item}){{{max(0, least - 1)},{most}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _nested_form(quote: str) -> Keyed:
    """JSON with bare keys, and strings between that quote."""
    string = Value(*map(Marker.of, (f":{quote}", f"{quote},", f"{quote}}}")))
    values = dict.fromkeys(schemas.TYPES, Value(*map(Marker.of, ":,}"))) | {"string": string}
    return Keyed(Marker.of("{"), Marker.of("{}"), values, quote)
