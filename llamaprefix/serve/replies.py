"""One generation request, as blocking calls on the model."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import jinja2

from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import ClosedError, PinError, SamplingError, StateError, StoreError
from llamaprefix.serve import tool_calls
from llamaprefix.serve.bodies import Chat, Generation, Sampling, Tool
from llamaprefix.serve.grammars import grammar_of
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.tool_calls import Json


def replies(llm: Llama, body: Generation, model: str) -> Iterator[Json]:
    """The reply, or a stream's chunks. The last one has the usage."""
    prompt, tools = body.plain()
    arguments: Json = body.model_dump(include=set(Sampling.model_fields), exclude_none=True) | {
        "model": model,
        "stream": bool(body.stream),
        "seed": secrets.randbits(31) if body.seed is None else body.seed % (2**32 - 1),
    }
    with refusing(body.field, "response_format" if body.response_format else "tools"):
        arguments |= _format(body)
        names: set[str] = set()
        reply: Any
        if isinstance(body, Chat):
            if body.max_completion_tokens:
                arguments["max_tokens"] = body.max_completion_tokens
            if tools and body.tool_choice != "none":
                names = {tool["function"]["name"] for tool in tools}
            reply = llm.create_chat_completion(prompt, **arguments | _tool_use(body, tools))
        else:
            reply = llm.create_completion(prompt, **arguments)
        if not body.stream:
            yield tool_calls.in_reply(reply, names) if names else reply
            return
        chunk: Json = {}
        for chunk in tool_calls.in_stream(reply, names) if names else reply:
            yield chunk
        yield chunk | {"choices": [], "usage": llm._latest_usage()}


@contextlib.contextmanager
def refusing(prompt_field: str, grammar_field: str = "") -> Iterator[None]:
    """Blame the field that an error comes from. Any other error is the server's own."""
    try:
        yield
    except SamplingError as error:
        field = "logit_bias" if "logit_bias" in str(error) else grammar_field
        raise Refusal(400, str(error), field) from error
    except PinError as error:
        raise Refusal(409, str(error), prompt_field) from error
    except (ClosedError, StateError, StoreError) as error:
        raise Refusal(503, str(error)) from error
    except (ValueError, TypeError, LookupError, RecursionError, jinja2.TemplateError) as error:
        code = "context_length_exceeded" if "exceed context window" in str(error) else None
        raise Refusal(400, str(error), prompt_field, code) from error


def _format(body: Generation) -> Json:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return {}
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise Refusal(400, "this type needs a json_schema", "response_format")
    schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
    return {"grammar": grammar_of(schema or {"type": "object"}, "response_format")}


def _tool_use(body: Chat, tools: list[Json] | None) -> Json:
    choice = body.tool_choice or "auto"
    if choice in ("auto", "none"):
        return {"tools": tools, "tool_choice": choice} if tools else {}
    wanted = [
        tool
        for tool in tools or ()
        if not isinstance(choice, Tool) or tool["function"]["name"] == choice.function.name
    ]
    if not wanted:
        raise Refusal(400, "tools has no such tool", "tool_choice")
    for tool in wanted:
        grammar_of(tool["function"]["parameters"], "tools")
    if len(wanted) == 1:
        named = {"type": "function", "function": {"name": wanted[0]["function"]["name"]}}
        return {"tools": tools, "tool_choice": named}
    try:
        schema = tool_calls.schema_of_any_call(wanted)
    except AttributeError as error:
        raise Refusal(400, "$defs must be an object", "tools") from error
    return {"tools": tools, "tool_choice": "auto", "grammar": grammar_of(schema, "tools")}
