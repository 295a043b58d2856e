"""Anthropic's Messages."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from llamaprefix.chat.events import (
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Json,
    Prefilled,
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
    Kind,
    Name,
    Stops,
    marks,
    text_part,
)
from llamaprefix.serve.protocols.completions import ResponseFormat
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import Refusal

_SIGNATURE = "unsigned"  # some clients send a thought back only if it has one
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
Marked = list[tuple[Breakpoint, Any]]


_OF_ITS_OWN = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class Source(Body):
    type: str
    data: str = ""
    url: str = ""
    content: Annotated[list[Block] | None, AsParts] = None


class Block(Hinted):
    """Of any type. One that the model can't take is its text, or else a placeholder."""

    type: Kind
    text: str = ""
    source: Source | str | None = None
    title: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    tool_name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[list[Block] | Json | None, AsParts] = None

    @property
    def inner(self) -> list[Block]:
        content = self.source.content if isinstance(self.source, Source) else self.content
        return content if isinstance(content, list) else []

    def parts(self) -> list[Json]:
        source = self.source if isinstance(self.source, Source) else Source(type="")
        if self.type == "image":
            url = f"data:;base64,{source.data}" if source.type == "base64" else source.url
            return [{"type": "image_url", "image_url": url}]
        if self.type == "tool_reference":
            return [text_part(f"The tool {self.tool_name} can be called.")]
        title = [text_part(self.title)] if self.title else []
        inner = [part for block in self.inner for part in block.parts()]
        text = source.data if source.type == "text" else self.text
        return title + (inner or [text_part(text, self.type)])


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], AsParts]

    def of_type(self, *kinds: str) -> list[Block]:
        return [block for block in self.content if block.type in kinds]


class Tool(Hinted):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = Field(None, alias="input_schema")
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Such a tool runs at Anthropic, or has a schema that only its models know."""
        return self.type not in (None, "custom")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.is_hosted and None in (self.name, self.parameters):
            raise ValueError("a tool needs a name and an input_schema")
        return self


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,))
        return ToolChoice("required" if self.type == "any" else self.type)


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: ResponseFormat | None = None
    effort: str | None = None


class Messages(Generating):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: Annotated[list[Block] | None, AsParts] = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    stop_sequences: Stops | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None
    thread: Json | None = None

    def request(self) -> Query:
        if self.thread is not None:  # on this code, Anthropic's client goes on without one
            raise Refusal(400, NOT_STORED, "thread", "thread_unsupported_request")
        choice, config = self.tool_choice or Choice(), self.output_config or OutputConfig()
        thinks = self.thinking and self.thinking.type != "disabled"
        wanted, (messages, marked) = config.format or self.output_format, self._messages()
        kwargs = self.template_kwargs(enable_thinking=thinks, reasoning_effort=config.effort)
        options = ChatOptions(
            template_kwargs=kwargs,
            tool_choice=choice.plain(),
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=wanted.as_schema("output_config.format") if wanted else None,
            continues=messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
        )
        tools = (tool for tool in self.tools or () if not tool.is_hosted)
        return Query(
            messages=messages,
            tools=[Function(**tool.model_dump()).as_tool() for tool in tools] or None,
            options=options,
            sampling=self.sampling(stop=self.stop_sequences),
            seed=self.seed,
            streams=bool(self.stream),
            parses_calls=True,
            **self.hints(marked),
        )

    def writer(self, model: str) -> _Writer:
        return _Writer(model)

    def _messages(self) -> tuple[list[Json], Marked]:
        messages: list[Json] = []
        marked: Marked = [(Breakpoint(0, ""), tool.hint) for tool in self.tools or () if tool.hint]

        def add(role: str, blocks: Sequence[Block], **fields: Any) -> None:
            marked.extend(marks(len(messages), blocks))
            content: Any = [part for block in blocks for part in block.parts()]
            if role == "assistant":  # its reply was one text, before calls cut it into blocks
                content = "".join(part.get("text", "") for part in content)
            given = {name: value for name, value in fields.items() if value}
            messages.append(for_template({"role": role, "content": content} | given))

        if self.system:
            add("system", self.system)
        for message in self.messages:
            for result in (results := message.of_type("tool_result")):
                add("tool", result.inner, tool_call_id=result.tool_use_id)
                if result.hint:
                    place = Breakpoint(len(messages) - 1, messages[-1]["content"])
                    marked.append((place, result.hint))
            texts = [block for block in message.content if block.type not in _OF_ITS_OWN]
            if texts or not results:
                thought = "".join(block.thinking for block in message.of_type("thinking"))
                calls = [tool_call(b.id, b.name, b.input) for b in message.of_type("tool_use")]
                add(message.role, texts, reasoning_content=thought, tool_calls=calls)
        return messages, marked


class _Writer:
    """Builds the message block by block. Each step of that is one event of a stream."""

    streams_overflow = False

    def __init__(self, model: str) -> None:
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = model
        self._blocks: list[tuple[Json, list[str]]] = []  # each as it opened, and its parts
        self._is_open = False

    def whole(self, choices: Sequence[list[Event]], usage: Json) -> Json:
        *_, last, _ = self._steps(without_broken_calls(choices[0]))
        content = [_filled(block, "".join(parts)) for block, parts in self._blocks]
        return {**self._head, "content": content, **last["delta"], "usage": last["usage"]}

    def waiting(self) -> str:
        return ""

    def part(self, choice: int, events: list[Event]) -> str:
        return "".join(map(named_event, self._steps(events)))

    def end(self, usage: Json) -> str:
        return ""

    def error(self, refusal: Refusal) -> str:
        return named_event(refusal.for_anthropic())

    def _steps(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            match event:
                case Prefilled(usage):
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                    message = self._head | empty | {"usage": _usage(usage)}
                    yield {"type": "message_start", "message": message}
                case Text(text):
                    yield from self._add({"type": "text", "text": ""}, "text", text)
                case Thought(text):
                    block = {"type": "thinking", "thinking": "", "signature": ""}
                    yield from self._add(block, "thinking", text)
                case CallStart(call_id, name):
                    yield from self._open(
                        {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                    )
                case Arguments(text):
                    self._blocks[-1][1].append(text)
                    yield self._delta(type="input_json_delta", partial_json=text)
                case CallEnd():
                    yield from self._close()
                case Finish(reason, usage, stop):
                    yield from self._close()
                    reason = "stop_sequence" if stop and reason == "stop" else _REASONS[reason]
                    delta = {"stop_reason": reason, "stop_sequence": stop}
                    yield {"type": "message_delta", "delta": delta, "usage": _usage(usage)}
                    yield {"type": "message_stop"}

    def _add(self, block: Json, kind: str, text: str) -> Iterator[Json]:
        if not (self._is_open and self._blocks[-1][0] == block):
            yield from self._open(block)
        self._blocks[-1][1].append(text)
        yield self._delta(type=f"{kind}_delta", **{kind: text})

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append((block, []))
        self._is_open = True

    def _close(self) -> Iterator[Json]:
        if self._is_open:
            if self._blocks[-1][0]["type"] == "thinking":
                yield self._delta(type="signature_delta", signature=_SIGNATURE)
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
            self._is_open = False

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}


def _filled(block: Json, text: str) -> Json:
    if block["type"] == "tool_use":
        return block | {"input": json.loads(text)}
    signed = {"signature": _SIGNATURE} if block["type"] == "thinking" else {}
    return block | {block["type"]: text} | signed


def _usage(usage: Json) -> Json:
    """Here `input_tokens` leaves out what was cached."""
    details = dict(usage["prompt_tokens_details"])
    cached = details.pop("cached_tokens")
    return details | {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
