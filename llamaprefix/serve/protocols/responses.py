"""OpenAI's Responses. Nothing is stored, so a client sends the whole conversation each time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llamaprefix.chat.events import (
    Json,
    tool_call,
)
from llamaprefix.chat.options import ChatOptions, ToolChoice
from llamaprefix.chat.render.messages import for_template
from llamaprefix.chat.renderer import Breakpoint
from llamaprefix.serve.protocols.bodies import (
    MOST_MESSAGES,
    MOST_TOOLS,
    NOT_STORED,
    AsParts,
    Body,
    Function,
    Generating,
    Hinted,
    Kind,
    Limit,
    Name,
    marks,
    text_part,
    unsupported,
)
from llamaprefix.serve.protocols.completions import ResponseFormat
from llamaprefix.serve.protocols.response_events import ResponseWriter
from llamaprefix.serve.query import Query

_NOT_STORED = unsupported(NOT_STORED)
_AsItems = BeforeValidator(lambda value: [{"content": value}] if isinstance(value, str) else value)
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")


_TEXTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_CALLS, _OUTPUTS = (
    ("function_call", "custom_tool_call"),
    ("function_call_output", "custom_tool_call_output"),
)


class Part(Hinted):
    type: Kind
    text: str = ""
    refusal: str = ""
    image_url: str | None = None

    def plain(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url or ""}
        return text_part(self.text or self.refusal, self.type, _TEXTS)


class Item(Body):
    type: Kind = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Annotated[list[Part] | None, AsParts] = None
    summary: list[Part] | None = None
    output: Annotated[list[Part] | None, AsParts] = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    @model_validator(mode="before")
    @classmethod
    def _as_placeholder(cls, item: Any) -> Any:
        """For what a hosted tool did, or any other item that the model can't take."""
        kind = item.get("type", "message") if isinstance(item, dict) else "message"
        if kind == "item_reference":
            raise ValueError(NOT_STORED)
        if kind in ("message", "reasoning", *_CALLS, *_OUTPUTS) or not isinstance(kind, str):
            return item
        role = "assistant" if kind.endswith("_call") else "user"
        return {"role": role, "content": [{"type": kind}]}

    @property
    def parts(self) -> list[Part]:
        return self.content or self.summary or self.output or []

    @property
    def text(self) -> str:
        return "\n".join(part.plain().get("text", "") for part in self.parts)

    def message(self, role: str, **fields: Any) -> Json:
        return for_template({"role": role, "content": [p.plain() for p in self.parts], **fields})


class Tool(Body):
    """A function, a custom tool that takes one text, a namespace of those, or a hosted tool."""

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: list[Tool] | None = None

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError("a tool of this type needs a name")
        return self

    def offered(self, within: Tool | None = None) -> Iterator[tuple[Json, Json]]:
        """Each as the model is shown it, and as a call to it is written. A hosted one is not."""
        if self.type == "namespace" and within is None:
            for tool in self.tools or ():
                yield from tool.offered(within=self)
        elif self.type in ("function", "custom"):
            namespace = within.name if within else None
            function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
            function["name"] = _full_name(namespace, self.name)
            call = {"type": "function_call", "name": self.name}
            if self.type == "custom":
                function["parameters"], call["type"] = self._one_text(), "custom_tool_call"
            call |= {"namespace": namespace} if namespace else {}
            yield {"type": "function", "function": function}, call

    def _one_text(self) -> Json:
        text = {"type": "string"}
        if grammar := (self.format or {}).get("definition"):
            text["description"] = f"It must follow this grammar:\n{grammar}"
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}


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
            tools=[shown for shown, _ in self._offered()] or None,
            options=options,
            sampling=self.sampling(max_tokens=self.max_output_tokens),
            seed=self.seed,
            streams=bool(self.stream),
            prompt_field="input",
            **self.hints(marked),
        )

    def writer(self, model: str) -> ResponseWriter:
        settings = self.model_dump(include=set(_ECHOED)) | {
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        calls = {shown["function"]["name"]: call for shown, call in self._offered()}
        return ResponseWriter(settings | {"model": model}, calls)

    def _offered(self) -> list[tuple[Json, Json]]:
        return [each for tool in self.tools or () for each in tool.offered()]

    def _messages(self) -> tuple[list[Json], list[tuple[Breakpoint, Any]]]:
        """The items of one reply become one message again."""
        messages: list[Json] = []
        marked: list[tuple[Breakpoint, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if item.type in _OUTPUTS:
                messages.append(item.message("tool", tool_call_id=item.call_id))
            elif item.type == "message" and item.role != "assistant":
                messages.append(item.message(item.role))
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_reply(messages[-1], item)
            marked += marks(len(messages) - 1, item.parts)
        return messages, marked


def _full_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name or ""


def _add_to_reply(message: Json, item: Item) -> None:
    if item.type in _CALLS:
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = tool_call(item.call_id or "", _full_name(item.namespace, item.name), arguments)
        message.setdefault("tool_calls", []).append(call)
    else:
        name = "reasoning_content" if item.type == "reasoning" else "content"
        message[name] = message.get(name, "") + item.text
