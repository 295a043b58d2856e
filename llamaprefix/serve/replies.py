"""One choice of a request, as blocking calls on the model. It runs in one worker thread."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from threading import Lock
from typing import Any

from llamaprefix.chat.events import Event, Finish, Json, Logprobs, Text
from llamaprefix.chat.syntax import Start
from llamaprefix.dropin.chat_handler import EventHandler
from llamaprefix.dropin.completion import usage_of
from llamaprefix.dropin.generation import Generation, tokenizer_of
from llamaprefix.dropin.llama import Llama
from llamaprefix.dropin.logprobs import LogprobWriter
from llamaprefix.errors import ArgumentError, EmptyPromptError
from llamaprefix.report import Report
from llamaprefix.serve.refusal import refusing
from llamaprefix.serve.request import Accepted, Request, Said, Update

Batches = Iterator[list[Event]]


class Choice:
    """One reply to one prompt. `llm` is a view of the model that nobody else has.

    `scoring` is a lock that the choices of a prompt share, so that only one scores it.
    """

    def __init__(
        self, llm: Llama, handler: EventHandler, request: Request, index: int, scoring: Lock
    ) -> None:
        self._llm = llm
        self._handler = handler
        self._request = request
        self._index = index
        self._scoring = scoring
        seed = request.seed
        seed = secrets.randbits(31) if seed is None else (seed + index % request.n) % (2**32 - 1)
        self._arguments: Json = request.sampling | {"seed": seed}

    def updates(self) -> Iterator[Update]:
        request = self._request
        with refusing(request.prompt_field):
            if self._llm.prefix_cache is None:  # stock would reuse another client's prompt
                self._llm.reset()  # type: ignore[no-untyped-call]
            batches = self._chat() if request.messages else self._completion()
            yield Accepted()
            if not request.streams and self._llm.prefix_cache is not None:
                batches = iter([[event for batch in batches for event in batch]])
            for batch in batches:  # stock's code can be stopped only between two of these
                yield Said(self._index, batch)

    def _chat(self) -> Batches:
        request, llm = self._request, self._llm
        llm.chat_handler = self._handler
        given: Json = {"messages": request.messages, "tools": request.tools}
        given |= {"logprobs": request.n_top is not None, "top_logprobs": request.n_top}
        batches: Any = llm.create_chat_completion(**given, **self._arguments)
        return batches  # type: ignore[no-any-return]

    def _completion(self) -> Batches:
        request, llm = self._request, self._llm
        prompt = request.prompt_of(self._index)
        tokens, _ = llm._renderer().request(prompt, None)
        if not len(tokens):
            raise EmptyPromptError("the prompt is empty")
        only_reads = request.sampling.get("max_tokens") == 0
        if llm.prefix_cache is None and (
            only_reads or (request.echo and request.n_top is not None)
        ):
            raise ArgumentError("echo", "this model runs uncached, and can't score a prompt")
        writer = None
        if request.n_top is not None:
            writer = LogprobWriter(tokenizer_of(llm), request.n_top, markers=None)
        arguments = {"max_tokens": 16} | self._arguments  # as at OpenAI, and in stock
        if request.options.schema is not None:
            dialect = self._handler.dialect(llm, with_tools=False)
            mask = dialect.mask(Start(), [], request.options, is_chat=False)
            arguments["logits_processor"] = [mask]
        note = writer.note if writer else None
        generation = Generation(llm, tokens.tolist(), arguments, on_sample=note)

        def batches() -> Batches:
            text = prompt if isinstance(prompt, str) else ""
            if request.echo or writer:
                text = text or tokenizer_of(llm).text(tokens)
            echo, report = self._echo(text, tokens, writer)
            if arguments["max_tokens"] == 0:
                report = report or llm.prefix_cache.warm(tokens)
                yield [*echo, Finish("length", usage_of(len(tokens), 0) | _cached(report))]
                return
            yield from filter(None, [echo])
            for piece in filter(None, generation.texts(streams=request.streams)):
                yield [*_logprobs(writer, piece), Text(piece)]
            reply, usage = generation.reply, generation.usage | _cached(report)
            rest = _logprobs(writer, "", and_the_rest=reply.stop is None)
            yield [*rest, Finish(reply.finish_reason or "stop", usage)]

        return batches()

    def _echo(
        self, text: str, tokens: Any, writer: LogprobWriter | None
    ) -> tuple[list[Event], Report | None]:
        """What is echoed of the prompt, and the report if that took a decode."""
        if not self._request.echo:
            if writer is not None:
                writer.skip(text)
            return [], None
        if writer is None:
            return [Text(text)], None
        frames = self._llm._prefix_frames
        with self._scoring:
            n_top = self._request.n_top or 0
            found, report = frames.backend.scorer.whole(frames.latest.options, tokens, n_top)
        return [Logprobs(writer.of_prompt(tokens.item(0), found)), Text(text)], report


def _logprobs(
    writer: LogprobWriter | None, text: str, *, and_the_rest: bool = False
) -> list[Event]:
    return [Logprobs(writer.of_text(text, and_the_rest=and_the_rest))] if writer else []


def _cached(report: Report | None) -> Json:
    return {"prompt_tokens_details": {"cached_tokens": report.cached_tokens}} if report else {}
