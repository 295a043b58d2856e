"""What the parser and the grammar need to know of a JSON schema: the types that it allows."""

from __future__ import annotations

from typing import Any

from llamaprefix.chat.events import Json

TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF = dict(zip((str, float, bool, type(None), list, dict), TYPES, strict=True))


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "number")


def alternatives(schema: Any, root: Json) -> list[tuple[str, Json]]:
    """The schemas of one type each that `schema` is the union of. Integers count as numbers."""
    found: list[tuple[str, Json]] = []
    pending, seen = [schema], set()
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        each = each if isinstance(each, dict) else {}
        branches = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
        if isinstance(each.get("$ref"), str):
            pending.append(_resolve(each["$ref"], root))
        elif isinstance(branches, list) and "type" not in each:
            pending += reversed(branches)
        else:
            found += _by_type(each)
    return found


def properties(schema: Any, root: Json) -> Json:
    objects = (each.get("properties") for _, each in alternatives(schema, root))
    return {k: v for each in objects if isinstance(each, dict) for k, v in each.items()}


def choices(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _by_type(schema: Json) -> list[tuple[str, Json]]:
    stated = schema.get("type")
    if not (names := [stated] if isinstance(stated, str) else isinstance(stated, list) and stated):
        listed = choices(schema) or ([{}] if "properties" in schema else None)
        names = list(dict.fromkeys(map(type_of, listed)) if listed else TYPES)
    return [
        (name if name in TYPES else "number", schema if name == stated else schema | {"type": name})
        for name in names
        if name in (*TYPES, "integer")
    ]


def _resolve(reference: str, root: Any) -> Any:
    for name in reference.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root
