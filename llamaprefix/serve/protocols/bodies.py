"""What the bodies of several routes share. Unlisted fields are ignored, as clients send many."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from llamaprefix.chat.events import Json
from llamaprefix.chat.grammar.limits import MOST_NESTING, is_too_deep
from llamaprefix.chat.options import ChatOptions
from llamaprefix.chat.render.media import placeholder
from llamaprefix.chat.render.messages import for_template
from llamaprefix.chat.renderer import Breakpoint
from llamaprefix.serve.query import Query
from llamaprefix.serve.users import salt_of_user

MOST_MESSAGES, MOST_TOOLS = 32_768, 4096
NOT_STORED = "no conversation is stored, so send the whole of it each time"
_MOST_BREAKPOINTS = 4
_LONG_RETENTIONS = ("1h", "12h", "24h")

Name = Annotated[str, Field(min_length=1, max_length=256)]
Kind = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]  # it may be quoted to the model
Stops = Annotated[list[Name], Field(max_length=256)]
_Unlimited = BeforeValidator(lambda value: sys.maxsize if value == -1 else value)
Limit = Annotated[int, Field(ge=1), _Unlimited]
LimitOrNothing = Annotated[int, Field(ge=0), _Unlimited]
AsParts = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def unsupported(cure: str) -> Any:
    """For a field that would change the answer, and so must not be ignored."""

    def refuse(value: object) -> None:
        if value:
            raise ValueError(f"this server doesn't support it; {cure}")

    return BeforeValidator(refuse)


def text_part(text: str, kind: str = "text", known: Container[str] = ("text",)) -> Json:
    """A part of a kind that the model can't take is its text, or else a placeholder."""
    return {"type": "text", "text": text if text or kind in known else placeholder(kind)}


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, strict=True)


class Hinted(Body):
    """Anthropic's and OpenAI's marks for what to cache. They are hints, and never an error."""

    cache_control: Any = Field(None, exclude=True)
    prompt_cache_breakpoint: Any = Field(None, exclude=True)

    @property
    def hint(self) -> Any:
        return self.cache_control or self.prompt_cache_breakpoint


class ImageUrl(Body):
    url: str


class Part(Hinted):
    image_url: ImageUrl | str | None = None
    type: Kind
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _has_its_image(cls, kind: str, earlier: ValidationInfo) -> str:
        if kind == "image_url" and earlier.data.get("image_url") is None:
            raise ValueError("a part of this type needs an image_url")
        return kind

    def plain(self) -> Json:
        if self.type == "image_url":
            return self.model_dump(include={"type", "image_url"})
        return text_part(self.text or self.refusal, self.type, known=("text", "refusal"))


class Called(Body):
    name: str
    arguments: str | Json | None = None


class CustomCall(Body):
    name: str
    input: str


class ToolCall(Body):
    id: str | None = None
    type: Literal["function", "custom"] = "function"
    function: Called | None = None
    custom: CustomCall | None = None

    @model_validator(mode="after")
    def _has_its_kind(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"the call has no {self.type}")
        return self


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part] | None, AsParts] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Called | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        parts = {} if self.content is None else {"content": [p.plain() for p in self.content]}
        return for_template(self.model_dump(exclude_none=True) | parts)


Messages = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": function}


class Tool(Body):
    type: Literal["function"]
    function: Function


class Salted(Body):
    """The fields that choose a namespace. `prompt_cache_key` names no one, so it is not one."""

    cache_salt: Annotated[str, Field(max_length=256)] | None = None
    safety_identifier: Any = None
    user: Any = None
    metadata: Any = None

    def salt(self, *, share_users: bool) -> str | None:
        """The `cache_salt`, or else that of the end user, if the body names one."""
        if self.cache_salt or share_users:
            return self.cache_salt
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        names = (self.safety_identifier, self.user, user_id)
        return next((salt_of_user(name) for name in names if name not in (None, "")), None)

    @model_validator(mode="before")
    @classmethod
    def _is_shallow(cls, body: Any) -> Any:
        if is_too_deep(body):
            raise ValueError(f"the body is nested more than {MOST_NESTING} deep")
        return body


class Templated(Salted, Hinted):
    cache_prompt: bool | None = None  # the default of the next two
    cache_reuse: bool | None = None
    cache_store: bool | None = None
    chat_template_kwargs: Json | None = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    def hints(self, marked: Sequence[tuple[Breakpoint, Any]]) -> Json:
        """The fields of a `Query`, from this body's hints and those in its messages."""
        hints = [self.hint, self.prompt_cache_options, *(hint for _, hint in marked)]
        ttls = [self.prompt_cache_retention, *(h.get("ttl") for h in hints if isinstance(h, dict))]
        is_cached = self.cache_prompt is not False
        return {
            "reuse": is_cached if self.cache_reuse is None else self.cache_reuse,
            "store": is_cached if self.cache_store is None else self.cache_store,
            "breakpoints": tuple(place for place, _ in marked[-_MOST_BREAKPOINTS:]),
            "retains": any(ttl in _LONG_RETENTIONS for ttl in ttls),
        }


def marks(message: int, parts: Sequence[Any]) -> Iterator[tuple[Breakpoint, Any]]:
    """The hints on the parts of one message's text."""
    hinted = [count for count, part in enumerate(parts, 1) if part.hint]
    for count in hinted[-_MOST_BREAKPOINTS:]:
        text = "\n".join(part.text for part in parts[:count])
        yield Breakpoint(message, text), parts[count - 1].hint


class Prompted(Templated):
    """A body for the routes under /cache, and for /tokenize."""

    prompt: str | list[int] | None = None
    messages: Messages | None = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self

    def request(self) -> Query:
        return Query(
            messages=[message.plain() for message in self.messages or ()] or None,
            prompts=() if self.prompt is None else (self.prompt,),
            tools=[tool.function.as_tool() for tool in self.tools or ()] or None,
            options=ChatOptions(template_kwargs=self.chat_template_kwargs or {}),
            prompt_field="prompt" if self.messages is None else "messages",
            **self.hints(()),
        )


class Sampling(Body):
    """Passed on under the same names."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    max_tokens: Limit | None = None
    stop: Annotated[Stops | None, _Listed] = None
    logit_bias: (
        Annotated[
            dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=2**16)
        ]
        | None
    ) = None

    def sampling(self, **others: Any) -> Json:
        """`others` are those that the protocol has its own names for."""
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return given | {name: value for name, value in others.items() if value is not None}


class Generating(Templated, Sampling):
    """What every route that generates takes."""

    seed: Annotated[int | None, BeforeValidator(lambda seed: None if seed == -1 else seed)] = None
    stream: bool | None = None
    grammar: Annotated[None, unsupported("give a JSON schema")] = None

    def template_kwargs(self, **others: Any) -> Json:
        given = {name: value for name, value in others.items() if value is not None}
        return given | (self.chat_template_kwargs or {})
