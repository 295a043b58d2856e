"""What a request may hold. Fields that are not listed are ignored, as clients send many."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from llamaprefix.chat.messages import for_template, one_prompt

MOST_CHOICES = 128  # of one request: its prompts, times `n`
_Text = Annotated[str, Field(min_length=1, max_length=256)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_AsParts = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, strict=True)


class Part(Body):
    type: Literal["text"]
    text: str


class Called(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part] | None, _AsParts] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        return for_template(self.model_dump())


_Messages = Annotated[list[Message], Field(min_length=1, max_length=4096)]


class Function(Body):
    name: _Text
    description: str | None = None
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedSchema(Body):
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # llama-cpp-python's spelling


class StreamOptions(Body):
    include_usage: bool | None = None


class Salted(Body):
    cache_salt: Annotated[str, Field(max_length=256)] | None = None


class Prompted(Salted):
    """A body for the routes under /cache."""

    prompt: str | list[int] | None = None
    messages: _Messages | None = None
    tools: Annotated[list[Tool], Field(max_length=128)] | None = None

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self

    @property
    def field(self) -> str:
        return "prompt" if self.messages is None else "messages"

    def plain(self) -> tuple[Any, Any]:
        """The prompt and the tools, as `PrefixCache` takes them."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or ()] or None
        return [m.plain() for m in self.messages] if self.messages else self.prompt, tools


class Sampling(Body):
    """Passed on under the same names."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[Annotated[list[_Text], Field(max_length=16)] | None, _Listed] = None
    logit_bias: (
        Annotated[dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]
        | None
    ) = None


class Generation(Prompted, Sampling):
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None

    @property
    def n_top(self) -> int | None:
        """How many of the likeliest tokens to list beside each, or None for no logprobs."""
        raise NotImplementedError

    def for_each_prompt(self) -> list[Self]:
        return [self]


class Completion(Generation):
    prompt: Annotated[  # type: ignore[assignment]
        str | list[int] | list[str] | list[list[int]], BeforeValidator(one_prompt)
    ]
    messages: None = None
    tools: None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: _TopCount | None = None
    suffix: Literal[""] | None = None
    echo: bool | None = None

    @model_validator(mode="after")
    def _has_few_choices(self) -> Self:
        if len(self._prompts()) * (self.n or 1) > MOST_CHOICES:
            raise ValueError(f"the prompts, times n, must be at most {MOST_CHOICES}")
        return self

    @property
    def n_top(self) -> int | None:
        return self.logprobs

    def for_each_prompt(self) -> list[Self]:
        return [self.model_copy(update={"prompt": prompt}) for prompt in self._prompts()]

    def plain(self) -> tuple[Any, Any]:
        return self._prompts()[0], None

    def _prompts(self) -> list[Any]:
        prompt = self.prompt
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_several else [prompt]


class Chat(Generation):
    messages: _Messages
    prompt: None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tool_choice: Tool | Literal["none", "auto", "required"] | None = None
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None

    @property
    def n_top(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self
