"""A chat handler that renders any chat, and parses the reply into text, thoughts and calls."""

from __future__ import annotations

import contextlib
import os
import random
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.chat.completions import Deltas, chat_head, whole_choice
from llamaprefix.chat.events import Event, Finish, Json, as_message
from llamaprefix.chat.options import ChatOptions, ToolChoice, schema_of
from llamaprefix.chat.prompter import Prompter
from llamaprefix.core import images
from llamaprefix.dropin.attributes import CallAttributes, raw_context
from llamaprefix.dropin.call import Call
from llamaprefix.dropin.completion import sampling_of, with_details
from llamaprefix.dropin.frames import Phase
from llamaprefix.dropin.rendering import PrompterHandler
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.projector import images_of
from llamaprefix.engine.validation import as_tokens
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import ArgumentError, ConfigError, EmptyPromptError
from llamaprefix.model.logprobs import LogprobWriter
from llamaprefix.model.options import Options
from llamaprefix.model.replies import (
    ReplyEvents,
    bias_as_processor,
    reply_limit,
    stops_of,
    usage_of,
)
from llamaprefix.scheduler.reply import Reply

Batches = Generator[list[Event], None, None]

_ONLY_OF_CHATS = {
    *("messages", "tools", "tool_choice", "functions", "function_call", "response_format"),
    *("logprobs", "top_logprobs"),
}


class ChatHandler(PrompterHandler):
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
        self._mmproj = None if mmproj is None else str(Path(mmproj).absolute())
        self._options = ChatOptions(template_kwargs=template_kwargs)

    def __call__(self, *, llama: StockLlama, **arguments: Any) -> Any:
        if arguments.get("functions") or arguments.get("function_call"):
            raise ArgumentError("functions", "give them as tools and tool_choice")
        options = replace(
            self._options,
            tool_choice=ToolChoice.of(arguments.get("tool_choice")),
            schema=schema_of(arguments.get("response_format"), "response_format"),
        )
        vocabulary = _vocabulary_of(llama)
        prompter = replace(self.prompter(llama, vocabulary, llama.tokenize), options=options)
        batches = _ChatReply(llama, prompter, arguments).batches()
        model = arguments.get("model") or llama.model_path
        if arguments.get("stream"):
            return _chunks(batches, chat_head(model, "chat.completion.chunk"))
        events = [event for batch in batches for event in batch]
        whole = {"choices": [whole_choice(0, events)], "usage": cast(Finish, events[-1]).usage}
        return chat_head(model, "chat.completion") | whole


class _ChatReply:
    """One reply, from our `Llama` or one that runs as stock. Making it raises what is wrong."""

    def __init__(self, llm: StockLlama, prompter: Prompter, given: Json) -> None:
        vocabulary = prompter.vocabulary
        self._llm = llm
        self._chat = chat = prompter.prepare(given["messages"], given.get("tools"), llm.n_ctx())
        self._tokens = as_tokens(chat.tokens, vocabulary.size, images_of(chat.tokens))
        if not len(self._tokens):
            raise EmptyPromptError("the prompt is empty")
        arguments = {name: value for name, value in given.items() if name not in _ONLY_OF_CHATS}
        if chat.mask is not None:
            arguments["logits_processor"] = [chat.mask, *(given.get("logits_processor") or ())]
        stops = [*stops_of(given), *chat.stops]
        self._arguments: Json = (
            arguments | bias_as_processor(arguments, vocabulary.size) | {"stop": stops}
        )

        limit = reply_limit(len(self._tokens), llm.n_ctx(), given.get("max_tokens"))
        pieces = vocabulary.pieces_with(chat.markers)
        self._reply = Reply(pieces, [stop.encode() for stop in stops], limit)
        writer = None
        if given.get("logprobs"):
            writer = LogprobWriter(vocabulary, given.get("top_logprobs") or 0, chat.markers)
        self._events = ReplyEvents(chat.parser, writer, stops_of(given))
        self._call = Call(Options(), on_sample=writer.note if writer else None)
        self._drafts = False

    def batches(self) -> Batches:
        """The events of each piece of text."""
        llm, said = self._llm, []
        is_cached = isinstance(llm, CallAttributes) and llm._prefix_loaded.backend is not None
        has_own_text = is_cached and llm.tokenizer_ is _vocabulary_of(llm)
        with contextlib.closing(
            self._by_the_cache() if has_own_text else self._by_stock()
        ) as texts:
            for text in texts:
                said += (batch := self._events.feed([text]))
                yield batch
                if self._events.has_ended:
                    break
        usage = usage_of(images.n_cells(self._tokens), self._reply.n_tokens)
        last = self._events.finish(
            self._reply, with_details(usage, self._call, drafts=self._drafts)
        )
        self._call.said = [as_message([*said, *last])]  # for lookahead
        yield last

    def _by_the_cache(self) -> Generator[str, None, None]:
        frames = cast(CallAttributes, self._llm)._prefix_frames
        outer, on_sample = frames.within(Phase.HANDLER), self._call.on_sample
        self._call = call = outer or frames.begin()
        self._drafts = frames.backend.model.config.draft
        call.markers, call.on_sample = self._chat.markers, on_sample
        arguments: Json = self._arguments | {"stream": True}
        chunks: Any = self._llm._create_completion(self._chat.tokens, **arguments)
        if outer is None:
            chunks = frames.drive(chunks, call, Phase.HANDLER, owner=True)
        with contextlib.closing(chunks):
            for chunk in chunks:
                self._reply = call.reply or self._reply
                yield chunk["choices"][0]["text"]

    def _by_stock(self) -> Generator[str, None, None]:
        """Not by `create_completion`, which would drop the text of the markers."""
        llm, seed = self._llm, self._arguments.get("seed")
        llm.set_seed(random.Random(llm._seed).randint(0, 2**32) if seed is None else seed)
        done = self._evaluate_images()
        rest = self._chat.tokens[done:]
        for token in llm.generate(rest, reset=not done, **sampling_of(self._arguments)):
            if self._call.on_sample is not None:
                row = llm._ctx.get_logits_ith(-1)
                self._call.on_sample(token, np.ctypeslib.as_array(row, (llm._n_vocab,)))
            yield from self._reply.add(token)
            if self._reply.finish_reason is not None:
                return

    def _evaluate_images(self) -> int:
        """Up to the end of the last, as upstream's handlers do. Returns how many ids that is."""
        llm, tokens, done = self._llm, self._tokens, 0
        for start, stop in images.ranges(tokens).items():
            if not done:
                llm.reset()  # type: ignore[no-untyped-call]
                llm._ctx.kv_cache_clear()  # type: ignore[no-untyped-call]
            llm.eval(tokens[done:start].tolist())
            image = images_of(self._chat.tokens)[images.key_at(tokens, start)]
            image.encode()
            image.decode(raw_context(llm), 0, llm.n_tokens, llm.n_batch)
            llm.n_tokens, done = images.position(tokens, stop), stop
        return done


def _vocabulary_of(llm: StockLlama) -> Vocabulary:
    if not isinstance(llm, CallAttributes):
        return Vocabulary(llm, Lifetime())
    loaded = llm._prefix_loaded
    return loaded.backend.model.vocabulary if loaded.backend else Vocabulary(llm, loaded.lifetime)


def _chunks(batches: Batches, head: Json) -> Iterator[Json]:
    deltas = Deltas(0)
    with contextlib.closing(batches):
        for batch in batches:
            yield from (head | {"choices": [choice]} for choice in deltas.of(batch))
