"""Filling in a chat template: a Jinja one, or one of upstream's built-in formats."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2 import nodes
from jinja2.filters import do_dictsort
from jinja2.sandbox import SandboxedEnvironment
from llama_cpp.llama_chat_format import (
    Jinja2ChatFormatter,
    LlamaChatCompletionHandlerRegistry,
    get_chat_completion_handler,
)

from llamaprefix.chat.events import Json
from llamaprefix.chat.render import pacing
from llamaprefix.chat.render.messages import Written
from llamaprefix.errors import ConfigError

# What a request's template arguments may not replace.
RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now"}
)


class Format(Protocol):
    @property
    def source(self) -> str:
        """Empty for a built-in format."""

    @property
    def stops(self) -> Sequence[str]: ...

    @property
    def writes_bos(self) -> bool: ...

    def __call__(self, messages: list[Json], variables: Mapping[str, Any]) -> str: ...


class JinjaFormat:
    """Renders as upstream does, but a template may change its own lists, as Kimi's does."""

    writes_bos = True

    def __init__(self, source: str, bos: str, eos: str) -> None:
        self.source = source
        self.stops = [eos] if eos else []
        environment = SandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[Jinja2ChatFormatter.IgnoreGenerationTags, "jinja2.ext.loopcontrols"],
        )
        environment.filters |= {"tojson": _tojson, "dictsort": _dictsort, "paced": _paced}
        self._variables = dict.fromkeys(("functions", "function_call", "tool_choice")) | {
            "bos_token": bos,
            "eos_token": eos,
            "raise_exception": _raise,
            "strftime_now": Jinja2ChatFormatter.strftime_now,
        }
        try:
            self._template = environment.from_string(_with_pacing(environment.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"line {error.lineno} of the chat template: {error}") from error

    def __call__(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        given = {**self._variables, **variables, "messages": messages}
        if "+ functions" in self.source:  # FireFunction's takes its tools and the date as text
            functions = _tojson([tool["function"] for tool in given.get("tools") or ()])
            given |= {"functions": functions, "datetime": given["strftime_now"]("%b %d %Y")}
        return self._template.render(_copied(given))


@dataclass(frozen=True)
class BuiltInFormat:
    """It knows no tools or thoughts, and always opens a reply."""

    formatter: Any
    stops: Sequence[str]
    writes_bos: bool
    source: str = ""

    @classmethod
    def named(cls, name: str) -> BuiltInFormat:
        handler: Any = get_chat_completion_handler(name)
        if (formatter := inspect.getclosurevars(handler).nonlocals.get("chat_formatter")) is None:
            raise ConfigError(f"the chat format {name!r} does more than fill in a template")
        sample = formatter(messages=[{"role": "user", "content": ""}])
        stops = [sample.stop] if isinstance(sample.stop, str) else sample.stop or []
        return cls(formatter, stops, sample.added_special)

    def __call__(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        return str(self.formatter(messages=_copied(messages)).prompt)


def only_formats(handler: object) -> bool:
    """Whether it is one of upstream's chat handlers that do no more than fill in a template."""
    return getattr(handler, "__qualname__", "").startswith("chat_formatter_to_")


def require_plain_format(name: str | None) -> None:
    handlers = LlamaChatCompletionHandlerRegistry._chat_handlers
    known = sorted(each for each, handler in handlers.items() if only_formats(handler))
    if name not in (None, *known):
        raise ConfigError(f"--chat-format must be one of {', '.join(known)}")


def _with_pacing(template: nodes.Template) -> nodes.Template:
    for loop in list(template.find_all(nodes.For)):
        loop.body.insert(
            0, nodes.ExprStmt(nodes.Filter(nodes.Const(0), "paced", [], [], None, None))
        )
    template.set_lineno(1)
    return template


@jinja2.pass_context  # or Jinja would call it only once, as it compiles
def _paced(context: object, value: object) -> None:
    pacing.check()


def _copied(value: Any) -> Any:
    """So that a template can change nothing of its caller's."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, Written) and value.source is not None and indent is None:
        return value.source
    layout: Json = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **layout)


def _listed(value: Any) -> Any:
    """Filters such as `map` give generators."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


def _dictsort(value: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(value, Written) and isinstance(value, dict):
        return list(value.items())
    return do_dictsort(value, *args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
