"""OpenAI's Responses. Nothing is stored, so a client sends the whole conversation each time."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llamaprefix.chat.events import (
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Json,
    Text,
    Thought,
    tool_call,
    without_broken_calls,
)
from llamaprefix.chat.options import ChatOptions, ToolChoice
from llamaprefix.chat.render.messages import for_template
from llamaprefix.chat.renderer import Breakpoint
from llamaprefix.serve.protocols import named_event
from llamaprefix.serve.protocols.bodies import (
    MOST_MESSAGES,
    MOST_TOOLS,
    NOT_STORED,
    AsParts,
    Body,
    Function,
    Generating,
    Hinted,
    Limit,
    marks,
    unsupported,
)
from llamaprefix.serve.protocols.completions import ResponseFormat
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import Refusal

_NOT_STORED = unsupported(NOT_STORED)
_AsItems = BeforeValidator(lambda value: [{"content": value}] if isinstance(value, str) else value)
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")


class Part(Hinted):
    type: Literal[
        "text",
        "input_text",
        "output_text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None

    def plain(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url or ""}
        return {"type": "text", "text": self.text or self.refusal}


class Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Annotated[list[Part] | None, AsParts] = None
    summary: list[Part] | None = None
    output: Annotated[list[Part] | None, AsParts] = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""

    @property
    def parts(self) -> list[Part]:
        return self.content or self.summary or self.output or []

    @property
    def text(self) -> str:
        return "\n".join(part.text or part.refusal for part in self.parts)

    def message(self, role: str, **fields: Any) -> Json:
        return for_template({"role": role, "content": [p.plain() for p in self.parts], **fields})


class Tool(Function):
    type: Literal["function"]


class TextOptions(Body):
    format: ResponseFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class Responses(Generating):
    input: Annotated[list[Item], Field(min_length=1, max_length=MOST_MESSAGES), _AsItems]
    instructions: str | None = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Limit | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    metadata: Json | None = None
    previous_response_id: Annotated[None, _NOT_STORED] = None
    conversation: Annotated[None, _NOT_STORED] = None
    prompt: Annotated[None, _NOT_STORED] = None
    background: Annotated[None, unsupported("wait for the reply, or stream it")] = None

    def request(self) -> Query:
        wanted, effort = self.text and self.text.format, self.reasoning and self.reasoning.effort
        options = ChatOptions(
            template_kwargs=self.template_kwargs(reasoning_effort=effort),
            tool_choice=ToolChoice.of(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            schema=wanted.as_schema("text.format") if wanted else None,
        )
        messages, marked = self._messages()
        return Query(
            messages=messages,
            tools=[tool.as_tool() for tool in self.tools or ()] or None,
            options=options,
            sampling=self.sampling(max_tokens=self.max_output_tokens),
            seed=self.seed,
            streams=bool(self.stream),
            prompt_field="input",
            **self.hints(marked),
        )

    def writer(self, model: str) -> _Writer:
        settings = self.model_dump(include=set(_ECHOED)) | {
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return _Writer(settings | {"model": model})

    def _messages(self) -> tuple[list[Json], list[tuple[Breakpoint, Any]]]:
        """The items of one reply become one message again."""
        messages: list[Json] = []
        marked: list[tuple[Breakpoint, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if item.type == "function_call_output":
                messages.append(item.message("tool", tool_call_id=item.call_id))
            elif item.type == "message" and item.role != "assistant":
                messages.append(item.message(item.role))
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_reply(messages[-1], item)
            marked += marks(len(messages) - 1, item.parts)
        return messages, marked


def _add_to_reply(message: Json, item: Item) -> None:
    if item.type == "function_call":
        call = tool_call(item.call_id or "", item.name or "", item.arguments)
        message.setdefault("tool_calls", []).append(call)
    else:
        name = "reasoning_content" if item.type == "reasoning" else "content"
        message[name] = message.get(name, "") + item.text


class _Writer:
    """Builds the response item by item. Each step of that is one event of a stream."""

    def __init__(self, settings: Json) -> None:
        self._response = settings | {
            "id": _identity("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._items: list[Json] = []  # that are done
        self._item: Json | None = None  # that is open
        self._texts: list[str] = []  # of that one
        self._numbers = itertools.count()
        self._has_begun = False

    def whole(self, choices: Sequence[list[Event]], usage: Json) -> Json:
        *_, last = self._steps(without_broken_calls(choices[0]))
        response: Json = last["response"]
        return response

    def part(self, choice: int, events: list[Event]) -> str:
        return "".join(map(self._numbered, self._steps(events)))

    def end(self, usage: Json) -> str:
        return ""

    def error(self, refusal: Refusal) -> str:
        """Some clients look for the first event, and some for the second."""
        told = refusal.for_openai()
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        failed = self._whole("response.failed", status="failed", error=error)
        return self._numbered(told["error"] | told | {"type": "error"}) + self._numbered(failed)

    def _numbered(self, step: Json) -> str:
        return named_event(step | {"sequence_number": next(self._numbers)})

    def _whole(self, kind: str, **changes: Any) -> Json:
        return {"type": kind, "response": self._response | {"output": list(self._items)} | changes}

    def _steps(self, events: list[Event]) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from map(self._whole, ("response.created", "response.in_progress"))
        for event in events:
            match event:
                case Text(text):
                    yield from self._add_text("message", text)
                case Thought(text):
                    yield from self._add_text("reasoning", text)
                case CallStart(call_id, name):
                    yield from self._open("function_call", call_id=call_id, name=name, arguments="")
                case Arguments(text):
                    self._texts.append(text)
                    yield self._step("function_call_arguments.delta", delta=text)
                case CallEnd(broken):
                    yield from self._close("completed" if broken is None else "incomplete")
                case Finish():
                    yield from self._finish(event)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if self._item is None or self._item["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(kind, content=[], **own)
            yield self._step("content_part.added", content_index=0, part=self._part(""))
        self._texts.append(text)
        yield self._step(
            f"{self._part('')['type']}.delta", content_index=0, delta=text, logprobs=[]
        )

    def _open(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        self._item = {"id": _identity(prefix), "type": kind, "status": "in_progress", **fields}
        yield self._step("output_item.added", item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text, self._texts = "".join(self._texts), []
        if item["type"] == "function_call":
            yield self._step("function_call_arguments.done", name=item["name"], arguments=text)
            item = item | {"arguments": text, "status": status}
        else:
            part = self._part(text)
            yield self._step(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._step("content_part.done", content_index=0, part=part)
            item = item | {"content": [part], "status": status}
        yield self._step("output_item.done", item=item)
        self._items.append(item)
        self._item = None

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status = "incomplete" if finish.reason == "length" else "completed"
        if not (self._items or self._item):
            yield from self._add_text("message", "")
        yield from self._close(status)
        usage = finish.usage
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": finish.thought_tokens},
            "total_tokens": usage["total_tokens"],
        }
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._whole(f"response.{status}", status=status, usage=counts, incomplete_details=why)

    def _part(self, text: str) -> Json:
        if self._item is not None and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _step(self, kind: str, **fields: Any) -> Json:
        assert self._item is not None
        place = {"output_index": len(self._items), "item_id": self._item["id"]}
        return {"type": f"response.{kind}", **place, **fields}


def _identity(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
