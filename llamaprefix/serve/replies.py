"""One generation request, as blocking calls on the model."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from llamaprefix.chat.renderer import REFUSALS
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import (
    ClosedError,
    ContextOverflow,
    PinError,
    SamplingError,
    StateError,
    StoreError,
)
from llamaprefix.serve import tool_calls
from llamaprefix.serve.bodies import Chat, Generation, Sampling, Tool
from llamaprefix.serve.constraints import Constraints
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.tool_calls import Json


def replies(llm: Llama, body: Generation, model: str, constraints: Constraints) -> Iterator[Json]:
    """The reply, or a stream's chunks. The last one has the usage."""
    arguments: Json = body.model_dump(include=set(Sampling.model_fields), exclude_none=True) | {
        "model": model,
        "stream": bool(body.stream),
        "seed": secrets.randbits(31) if body.seed is None else body.seed % (2**32 - 1),
    }
    with refusing(body.field):
        prompt, tools = body.plain()
        schema, field = _schema(body, tools)
        if schema is not None:
            arguments["logits_processor"] = [constraints.processor(schema, field)]
        names: set[str] = set()
        reply: Any
        if isinstance(body, Chat):
            if tools and body.tool_choice != "none":
                names = {tool["function"]["name"] for tool in tools}
            reply = llm.create_chat_completion(prompt, tools=tools, **arguments)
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
def refusing(prompt_field: str) -> Iterator[None]:
    """Blame the field that an error comes from. Any other error is the server's own."""
    try:
        yield
    except SamplingError as error:
        raise Refusal(400, str(error), "logit_bias") from error
    except PinError as error:
        raise Refusal(409, str(error), prompt_field) from error
    except (ClosedError, StateError, StoreError) as error:
        raise Refusal(503, str(error)) from error
    except REFUSALS as error:
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        raise Refusal(400, str(error), prompt_field, code) from error


def _schema(body: Generation, tools: list[Json] | None) -> tuple[Json | None, str]:
    """What the reply must fit, if anything, and the field that says so."""
    choice = body.tool_choice if isinstance(body, Chat) else None
    if choice not in (None, "auto", "none"):
        functions = [tool["function"] for tool in tools or ()]
        if isinstance(choice, Tool):
            functions = [each for each in functions if each["name"] == choice.function.name]
        if not functions:
            raise Refusal(400, "tools has no such tool", "tool_choice")
        return tool_calls.schema_of_a_call(functions), "tools"
    wanted, field = body.response_format, "response_format"
    if wanted is None or wanted.type == "text":
        return None, field
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise Refusal(400, "this type needs a json_schema", field)
    schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
    return schema or {"type": "object"}, field
