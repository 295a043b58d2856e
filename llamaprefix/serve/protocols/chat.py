"""OpenAI's Chat Completions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from llamaprefix.chat.completions import Deltas, chat_head, whole_choice
from llamaprefix.chat.events import Event, Json
from llamaprefix.chat.options import ChatOptions, ToolChoice
from llamaprefix.serve.protocols.bodies import MOST_TOOLS, Limit, Messages, Tool, marks, unsupported
from llamaprefix.serve.protocols.completions import ChoiceWriter, TopCount, WithChoices
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import Refusal


class Chat(WithChoices):
    messages: Messages
    prompt: None = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[None, unsupported("give them as tools")] = None
    function_call: Annotated[None, unsupported("give it as tool_choice")] = None
    max_completion_tokens: Limit | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def request(self) -> Query:
        if self.continue_final_message and self.add_generation_prompt:
            raise Refusal(400, "it rules out add_generation_prompt", "continue_final_message")
        options = ChatOptions(
            template_kwargs=self.template_kwargs(reasoning_effort=self.reasoning_effort),
            tool_choice=ToolChoice.of(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            schema=self.reply_schema(),
            opens_reply=self.add_generation_prompt is not False,
            continues=bool(self.continue_final_message),
        )
        contents = enumerate(message.content or () for message in self.messages)
        return Query(
            messages=[message.plain() for message in self.messages],
            tools=[tool.function.as_tool() for tool in self.tools or ()] or None,
            options=options,
            sampling=self.sampling(max_tokens=self.max_completion_tokens),
            seed=self.seed,
            n=self.n or 1,
            n_top=self.top_logprobs or 0 if self.logprobs else None,
            streams=bool(self.stream),
            **self.hints([mark for content in contents for mark in marks(*content)]),
        )

    def writer(self, model: str) -> ChoiceWriter:
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        return _Writer(chat_head(model, kind), self.n or 1, wants_usage=self.wants_usage)


class _Writer(ChoiceWriter):
    def __init__(self, head: Json, n_choices: int, *, wants_usage: bool) -> None:
        super().__init__(head, wants_usage=wants_usage)
        self._deltas = list(map(Deltas, range(n_choices)))

    def _choice(self, index: int, events: list[Event]) -> Json:
        return whole_choice(index, events)

    def _chunks(self, index: int, events: list[Event]) -> Iterable[Json]:
        return self._deltas[index].of(events)
