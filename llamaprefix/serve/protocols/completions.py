"""OpenAI's Completions, and what Chat Completions has in common with it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llamaprefix.chat.completions import completion_head, joined_logprobs
from llamaprefix.chat.events import Event, Finish, Json, Text
from llamaprefix.chat.options import ChatOptions, Schema, schema_of
from llamaprefix.chat.render.messages import one_prompt
from llamaprefix.serve.protocols.bodies import Body, Generating, LimitOrNothing
from llamaprefix.serve.query import Prompt, Query
from llamaprefix.serve.refusal import Refusal

MOST_CHOICES = 128  # of one request: its prompts, times `n`
TopCount = Annotated[int, Field(ge=0, le=20)]


class NamedSchema(Body):
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(NamedSchema):
    """llama-cpp-python, Responses and Anthropic have the schema at this level."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self, field: str) -> Schema | None:
        return schema_of(self.model_dump(by_alias=True, exclude_none=True), field)


class StreamOptions(Body):
    include_usage: bool | None = None


class WithChoices(Generating):
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None  # llama-server's spelling
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None

    def reply_schema(self) -> Schema | None:
        if self.json_schema is not None:
            return Schema(self.json_schema, field="json_schema")
        return self.response_format.as_schema("response_format") if self.response_format else None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Completion(WithChoices):
    prompt: Annotated[str | list[int] | list[str] | list[list[int]], BeforeValidator(one_prompt)]
    messages: None = None
    tools: None = None
    max_tokens: LimitOrNothing | None = None
    logprobs: TopCount | None = None
    suffix: Literal[""] | None = None
    echo: bool | None = None

    @model_validator(mode="after")
    def _has_few_choices(self) -> Self:
        if len(self._prompts()) * (self.n or 1) > MOST_CHOICES:
            raise ValueError(f"the prompts, times n, must be at most {MOST_CHOICES}")
        return self

    def request(self) -> Query:
        return Query(
            prompts=self._prompts(),
            options=ChatOptions(schema=self.reply_schema()),
            sampling=self.sampling(),
            seed=self.seed,
            n=self.n or 1,
            n_top=self.logprobs,
            echo=bool(self.echo),
            streams=bool(self.stream),
            prompt_field="prompt",
            **self.hints(()),
        )

    def writer(self, model: str) -> ChoiceWriter:
        return ChoiceWriter(completion_head(model), wants_usage=self.wants_usage)

    def _prompts(self) -> tuple[Prompt, ...]:
        prompt = self.prompt
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return tuple(prompt) if is_several else (prompt,)  # type: ignore[arg-type, return-value]


class ChoiceWriter:
    streams_overflow = False

    def __init__(self, head: Json, *, wants_usage: bool) -> None:
        self._head = head
        self._opening = f'data: {json.dumps(head)[:-1]}, "choices": ['  # of every chunk
        self._wants_usage = wants_usage

    def whole(self, choices: Sequence[list[Event]], usage: Json) -> Json:
        written = [self._choice(index, events) for index, events in enumerate(choices)]
        return self._head | {"choices": written, "usage": usage}

    def waiting(self) -> str:
        return ""

    def part(self, choice: int, events: list[Event]) -> str:
        text = ""
        for chunk in self._chunks(choice, events):
            text += f"{self._opening}{json.dumps(chunk)}]}}\n\n"
        return text

    def end(self, usage: Json) -> str:
        last = _data(self._head | {"choices": [], "usage": usage}) if self._wants_usage else ""
        return f"{last}data: [DONE]\n\n"

    def error(self, refusal: Refusal) -> str:
        return _data(refusal.for_openai())

    def _choice(self, index: int, events: list[Event]) -> Json:
        return {
            "text": "".join(event.text for event in events if isinstance(event, Text)),
            "index": index,
            "logprobs": joined_logprobs(events),
            "finish_reason": events[-1].reason if isinstance(events[-1], Finish) else None,
        }

    def _chunks(self, index: int, events: list[Event]) -> Iterable[Json]:
        return [self._choice(index, events)]


def _data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
