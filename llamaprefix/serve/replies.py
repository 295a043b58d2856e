"""One choice of a request: prepared on a worker, decoded by the model, and parsed on asyncio."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from llamaprefix.chat.events import Event, Finish, Json, Logprobs, Prefilled, Text, as_message
from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.render.messages import AS_WRITTEN
from llamaprefix.core.images import n_cells
from llamaprefix.errors import ArgumentError
from llamaprefix.model.model import Model
from llamaprefix.model.options import Options
from llamaprefix.model.prefix_cache import PrefixCache
from llamaprefix.model.replies import usage_of
from llamaprefix.model.ticket import Ticket
from llamaprefix.report import Report
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.request import Output, Status
from llamaprefix.serve.preparing import Prepared, Preparer
from llamaprefix.serve.query import Accepted, Progress, Query, Said, Update
from llamaprefix.serve.refusal import refusing
from llamaprefix.serve.workers import Workers


class Choice:
    """One reply to one prompt. Read `updates` once; leaving it early ends the request."""

    _prepared: Prepared

    def __init__(
        self,
        model: Model,
        workers: Workers,
        prompter: Prompter,
        options: Options,
        request: Query,
        index: int,
    ) -> None:
        self._model = model
        self._workers = workers
        self._prompter = prompter
        self._options = options
        self._request = request
        self._index = index
        self._handle = options.handle()
        self._outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._sink = workers.sink(self._outputs)
        self._only_reads = not request.messages and request.sampling.get("max_tokens") == 0
        self._reads_first = self._only_reads or (request.echo and request.n_top is not None)
        self._report: Report | None = None
        self._ticket: Ticket | None = None
        self._is_over = False

    async def updates(self, scoring: asyncio.Lock) -> AsyncGenerator[Update, None]:
        """The choices of a prompt share `scoring`, so that only one of them scores it."""
        request, index, outputs = self._request, self._index, self._outputs
        try:
            with refusing(request.prompt_field):
                is_heavy = request.is_heavy or upkeep.is_due(self._model.manager)
                await self._workers.render(self._prepare, is_heavy=is_heavy)
                yield Accepted()
                if request.echo or self._only_reads:
                    async with scoring:
                        echo = await self._workers.wait_for(self._read_prompt)
                    yield Said(index, echo)
                    if self._only_reads:
                        return

                parser, n_prompt = self._prepared.events, len(self._prepared.tokens)
                said: list[Event] = []
                announcing, is_running = None, True
                while is_running and not parser.has_ended:
                    output = await outputs.get()
                    texts = [*output.texts]
                    while not outputs.empty():  # this task has fallen behind the loop
                        output = outputs.get_nowait()
                        texts += output.texts
                    if output.error is not None:
                        raise output.error
                    if output.n_computed < n_prompt and not texts:
                        yield Progress(output.n_computed, n_prompt)
                        continue
                    events = parser.feed(texts)
                    if announcing is None:
                        announcing = self._announce()
                        events[:0] = [Prefilled(self._usage())] if request.messages else []
                    is_running = output.status is not Status.FINISHED
                    said += events
                    if events and request.streams:
                        yield Said(index, events)

                self._close()
                last = parser.finish(self._prepared.sampling.reply, self._usage())
                self._look_ahead(said + last)
                await asyncio.gather(*filter(None, [announcing]))
                yield Said(index, last if request.streams else said + last)
        finally:
            self._close()

    def _prepare(self) -> None:
        if self._reads_first and not self._model.is_cached:
            raise ArgumentError("echo", "this model runs uncached, and can't score a prompt")
        self._prepared = Preparer(
            self._model, self._prompter, self._request, self._index, reuse=self._options.reuse
        ).prepare()
        if not self._reads_first:
            self._submit()

    def _submit(self) -> None:
        it = self._prepared
        delivery = {"streams": True, "streams_progress": True, "runs_ahead": True}
        request = self._model.request(
            self._handle, it.tokens, it.images, it.prompt, it.sampling, it.chat, **delivery
        )
        self._ticket = self._model.submit(request, self._sink)
        if self._is_over:  # its task was cancelled while this thread was at work
            self._ticket.close()

    def _close(self) -> None:
        self._is_over = True
        if self._ticket is not None:
            self._ticket.close()

    def _read_prompt(self, cancel: threading.Event) -> list[Event]:
        """On a worker. Score or warm the prompt if that is asked for, and return its echo."""
        it, request, model = self._prepared, self._request, self._model
        options = replace(self._options, cancel=cancel)
        echo: list[Event] = [Text(it.text)] if request.echo else []
        if request.echo and it.logprobs is not None:
            found, self._report = model.scorer.whole(options, it.tokens, request.n_top or 0)
            echo.insert(0, Logprobs(it.logprobs.of_prompt(it.tokens.item(0), found)))
        if self._only_reads:
            cache = PrefixCache(model, options, lambda: model.renderer(self._prompter))
            self._report = self._report or cache.warm(it.tokens)
            return [*echo, Finish("length", self._usage())]
        if self._reads_first:
            self._submit()
        return echo

    def _announce(self) -> asyncio.Future[None]:
        """Those who are told of the report may diagnose it, which is too slow for this thread."""
        assert self._ticket is not None
        report = self._ticket.request.report(self._prepared.chat)
        self._report = self._report or report

        def announce() -> None:
            self._model.announce(report)
            if self._options.on_report is not None:
                self._options.on_report(report)

        return asyncio.ensure_future(self._workers.render(announce))

    def _usage(self) -> Json:
        n_prompt = n_cells(self._prepared.tokens)
        cached = min(self._report.cached_tokens, n_prompt) if self._report else 0
        usage = usage_of(n_prompt, self._prepared.sampling.reply.n_tokens)
        details = {"cached_tokens": cached}
        if self._model.config.shift:
            details["shift_tokens"] = self._report.shift_tokens if self._report else 0
        return usage | {"prompt_tokens_details": details}

    def _look_ahead(self, events: list[Event]) -> None:
        request, model = self._request, self._model
        if model.lookahead and request.messages and not request.options.continues:
            prompter = replace(self._prompter, tokenize=model.vocabulary.tokenize)
            said = as_message(events)
            for call in said.get("tool_calls", ()) if request.parses_calls else ():
                call["function"]["arguments"] = call["function"]["arguments"].rstrip(AS_WRITTEN)
            turns = partial(
                model.renderer(prompter).next_turns,
                [*request.messages, said],
                {"tools": request.tools},
                request.sampling.get("max_tokens"),
            )
            model.lookahead.offer(self._handle, self._options, turns)
        elif model.lookahead:
            model.lookahead.offer(self._handle, self._options)
