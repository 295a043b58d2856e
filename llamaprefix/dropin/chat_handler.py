"""Chat handlers that render any chat, and parse the reply into text, thoughts and tool calls."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_cpp.llama import Llama as StockLlama

from llamaprefix.chat.completions import Deltas, chat_head, whole_choice
from llamaprefix.chat.events import Event, Finish, Json, Logprobs, Prefilled, as_message
from llamaprefix.chat.options import ChatOptions, ToolChoice, schema_of
from llamaprefix.chat.parser import Parser
from llamaprefix.chat.prompter import Prompter
from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.completion import as_stops
from llamaprefix.dropin.generation import Generation, tokenizer_of
from llamaprefix.dropin.logprobs import LogprobWriter
from llamaprefix.errors import ArgumentError, ConfigError

Batches = Generator[list[Event], None, None]


class EventHandler(Prompter):
    """A `chat_handler` whose result is a stream of events, in a batch for each piece of text.

    All that is wrong with a request is raised by the call itself, before anything is decoded.
    """

    def __call__(self, *, llama: StockLlama, **arguments: Any) -> Any:
        messages, tools = arguments.pop("messages"), arguments.pop("tools", None)
        logprobs, top_logprobs = arguments.pop("logprobs", 0), arguments.pop("top_logprobs", 0)
        for name in ("functions", "function_call", "tool_choice", "response_format"):
            arguments.pop(name, None)  # what they say is in the options
        options, dialect = self._options, self.dialect(llama, with_tools=bool(tools))
        prompt = self._prompt(llama, dialect, messages, tools, llama.n_ctx())
        functions = dialect.callable(messages, tools, options)
        start, markers = dialect.start(prompt, messages, options), dialect.markers[bool(functions)]
        if (mask := dialect.mask(start, functions, options)) is not None:
            arguments["logits_processor"] = [mask, *(arguments.get("logits_processor") or ())]
        own_stops = [stop.decode() for stop in as_stops(arguments.get("stop"))]
        arguments["stop"] = [*own_stops, *dialect.template.format.stops]
        writer = (
            LogprobWriter(tokenizer_of(llama), top_logprobs or 0, markers) if logprobs else None
        )
        tokens = self._tokenize(llama, dialect, prompt, messages)
        generation = Generation(llama, tokens, arguments, markers, writer.note if writer else None)
        parser = dialect.parser(start, functions, options, is_masked=mask is not None)
        return self._noting(llama, _parsed(generation, parser, writer, own_stops))

    def _noting(self, llama: StockLlama, batches: Batches) -> Batches:
        """Tell lookahead the message that the chat will go on with."""
        events: list[Event] = []
        with contextlib.closing(batches):
            for batch in batches:
                events += batch
                yield batch
        if isinstance(llama, CallAttributes):
            said = [] if self._options.continues else [as_message(events)]
            llama._prefix_frames.current().said = said


def _parsed(
    generation: Generation, parser: Parser, writer: LogprobWriter | None, stops: list[str]
) -> Batches:
    thought_tokens, has_begun = 0, False

    def batch(text: str, events: list[Event], *, and_the_rest: bool = False) -> list[Event]:
        nonlocal has_begun
        if writer is not None:
            events.insert(0, Logprobs(writer.of_text(text, and_the_rest=and_the_rest)))
        if not has_begun:
            events.insert(0, Prefilled(generation.usage))
            has_begun = True
        return events

    with contextlib.closing(generation.texts()) as texts:
        for text in texts:
            if events := batch(text, parser.feed(text)):
                yield events
            thought_tokens += bool(text) and parser.is_in_thought
            if parser.has_ended:
                break
    reply = generation.reply
    is_cut_short = reply.finish_reason == "length" and not parser.has_ended
    events = batch("", parser.finish(is_cut_short=is_cut_short), and_the_rest=reply.stop is None)
    reason = "length" if is_cut_short else "tool_calls" if parser.n_calls else "stop"
    stop = next((each for each in stops if each.encode() == reply.stop), None)
    yield [*events, Finish(reason, generation.usage, stop, thought_tokens)]


class ChatHandler(Prompter):
    """A `chat_handler` that renders and parses as the server does, on any model.

    It returns `tool_calls` and `reasoning_content`, in the form that it learns from the model's own
    template. With the file of a vision model's projector as `mmproj`, it takes images. The other
    keyword arguments go to the template, as in `ChatHandler(enable_thinking=False)`.
    """

    def __init__(
        self, mmproj: str | os.PathLike[str] | None = None, **template_kwargs: Any
    ) -> None:
        if mmproj is not None and not Path(mmproj).is_file():
            raise ConfigError(f"mmproj must be a projector's file, not {mmproj!r}")
        path = None if mmproj is None else str(Path(mmproj).absolute())
        super().__init__(ChatOptions(template_kwargs=template_kwargs), mmproj=path)

    def __call__(self, *, llama: StockLlama, **arguments: Any) -> Any:
        if arguments.get("functions") or arguments.get("function_call"):
            raise ArgumentError("functions", "give them as tools and tool_choice")
        options = replace(
            self._options,
            tool_choice=ToolChoice.of(arguments.get("tool_choice")),
            schema=schema_of(arguments.get("response_format"), "response_format"),
        )
        batches = EventHandler(options, mmproj=self._mmproj)(llama=llama, **arguments)
        model = arguments.get("model") or llama.model_path
        if arguments.get("stream"):
            return _chunks(batches, chat_head(model, "chat.completion.chunk"))
        events = [event for batch in batches for event in batch]
        whole = {"choices": [whole_choice(0, events)], "usage": events[-1].usage}
        return chat_head(model, "chat.completion") | whole


def _chunks(batches: Batches, head: Json) -> Iterator[Json]:
    deltas = Deltas(0)
    with contextlib.closing(batches):
        for batch in batches:
            yield from (head | {"choices": [choice]} for choice in deltas.of(batch))
