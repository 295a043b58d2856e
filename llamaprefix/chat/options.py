"""What a chat request asks for beside its messages, in no protocol's words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from llamaprefix.chat.events import Json
from llamaprefix.chat.render.formats import RESERVED
from llamaprefix.errors import ArgumentError


class Schema(NamedTuple):
    value: Json
    is_strict: bool = False  # a keyword that can't be enforced is then an error
    field: str = "response_format"  # what the caller calls it


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # of the only tools that may be called

    @classmethod
    def of(cls, choice: Any) -> ToolChoice:
        """From OpenAI's `tool_choice`, of either protocol."""
        match choice:
            case None:
                return cls()
            case "none" | "auto" | "required":
                return cls(choice)
            case {"function": {"name": str(name)}} | {
                "type": "function" | "custom",
                "name": str(name),
            }:
                return cls("required", (name,))
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
                "mode": "auto" | "required" as mode,
                "tools": list(tools),
            } if all(isinstance(tool, dict) for tool in tools):
                return cls(mode, tuple(name for tool in tools for name in cls.of(tool).names or ()))
        raise ArgumentError("tool_choice", "it must be none, auto, required, or name functions")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    schema: Schema | None = None
    opens_reply: bool = True
    continues: bool = False  # the last message, if it is the assistant's

    def __post_init__(self) -> None:
        check_template_kwargs(self.template_kwargs)


def check_template_kwargs(kwargs: Mapping[str, Any]) -> None:
    if reserved := RESERVED.intersection(kwargs):
        raise ArgumentError("chat_template_kwargs", f"it can't set {min(reserved)}")


def with_thinking(kwargs: Mapping[str, Any]) -> Json:
    """Templates have two names for the switch, and an effort of "none" turns it off too."""
    switch = kwargs.get("enable_thinking", kwargs.get("thinking"))
    switch = False if switch is None and kwargs.get("reasoning_effort") == "none" else switch
    switches = {} if switch is None else {"enable_thinking": switch, "thinking": switch}
    return {**switches, **kwargs}


def schema_of(response_format: Mapping[str, Any] | None, field: str) -> Schema | None:
    """From the `response_format` of Chat Completions or of stock, or the `format` of others."""
    if response_format is None or response_format["type"] == "text":
        return None
    named = response_format.get("json_schema")
    if (
        response_format["type"] == "json_schema"
        and named is None
        and "schema" not in response_format
    ):
        raise ArgumentError(field, "this type needs a json_schema")
    named = named or response_format
    return Schema(named.get("schema") or {"type": "object"}, bool(named.get("strict")), field)
