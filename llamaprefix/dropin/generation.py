"""The text of one reply as it comes, from our `Llama` or from one that runs as stock."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.chat.events import Json
from llamaprefix.core import images
from llamaprefix.dropin.attributes import CallAttributes, raw_context
from llamaprefix.dropin.call import Call
from llamaprefix.dropin.completion import (
    as_stops,
    bias_as_processor,
    reply_limit,
    sampling_of,
    usage_of,
    with_details,
)
from llamaprefix.dropin.frames import Phase
from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.dropin.options import Options
from llamaprefix.dropin.tokenizer import CheckedTokenizer
from llamaprefix.engine.context import Logits
from llamaprefix.engine.projector import images_of
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import EmptyPromptError
from llamaprefix.scheduler.reply import Reply


def tokenizer_of(llm: StockLlama) -> CheckedTokenizer:
    backend = llm._prefix_loaded.backend if isinstance(llm, CallAttributes) else None
    return backend.tokenizer if backend else CheckedTokenizer(llm, Lifetime())


class Generation:
    """One reply to `prompt`. Making it checks the arguments, and decodes nothing yet.

    `arguments` are those of `create_completion`. The control tokens in `markers` keep their text,
    which upstream's own loop would drop. Read `texts` once, and then `reply` and `usage`.
    """

    def __init__(
        self,
        llm: StockLlama,
        prompt: list[int],
        arguments: Json,
        markers: frozenset[int] = frozenset(),
        on_sample: Callable[[int, Logits], object] | None = None,
    ) -> None:
        self._tokens = as_tokens(prompt, llm._n_vocab, images_of(prompt))
        if not len(prompt):
            raise EmptyPromptError("the prompt is empty")
        limit = reply_limit(len(prompt), llm.n_ctx(), arguments.get("max_tokens"))
        pieces = tokenizer_of(llm).pieces_with(markers)
        self.reply = Reply(pieces, as_stops(arguments.get("stop")), limit)
        self._llm = llm
        self._prompt = prompt
        self._arguments = arguments | bias_as_processor(arguments, llm._n_vocab)
        self._markers = markers
        self._on_sample = on_sample
        self._call = Call(Options())  # an empty one, unless the cache has a hand in it
        self._drafts = False

    @property
    def usage(self) -> Json:
        usage = usage_of(images.n_cells(self._tokens), self.reply.n_tokens)
        return with_details(usage, self._call, drafts=self._drafts)

    def texts(self, *, streams: bool = True) -> Generator[str, None, None]:
        llm = self._llm
        if isinstance(llm, CallAttributes) and llm.tokenizer_ is tokenizer_of(llm):
            return self._by_the_cache(llm, streams)
        return self._by_stock()

    def _by_the_cache(self, llm: CallAttributes, streams: bool) -> Generator[str, None, None]:
        frames = llm._prefix_frames
        chat = frames.within(Phase.HANDLER)
        self._call = call = chat or frames.begin()
        self._drafts = frames.backend.config.draft
        call.markers, call.on_sample = self._markers, self._on_sample
        arguments: Json = self._arguments | {"stream": streams}
        chunks: Any = llm._create_completion(self._prompt, **arguments)
        if chat is None:
            chunks = frames.drive(chunks, call, Phase.HANDLER, owner=True)
        with contextlib.closing(chunks):
            for chunk in chunks:
                self.reply = call.reply or self.reply
                yield chunk["choices"][0]["text"]

    def _by_stock(self) -> Generator[str, None, None]:
        llm, seed = self._llm, self._arguments.get("seed")
        llm.set_seed(random.Random(llm._seed).randint(0, 2**32) if seed is None else seed)
        done = self._evaluate_images()
        rest = self._prompt[done:]
        for token in llm.generate(rest, reset=not done, **sampling_of(self._arguments)):
            if self._on_sample is not None:
                row = llm._ctx.get_logits_ith(-1)
                self._on_sample(token, np.ctypeslib.as_array(row, (llm._n_vocab,)))
            yield from self.reply.add(token)
            if self.reply.finish_reason is not None:
                return

    def _evaluate_images(self) -> int:
        """Up to the end of the last, as upstream's handlers do. Returns how many ids that is."""
        llm, tokens, done = self._llm, self._tokens, 0
        for start, stop in images.ranges(tokens).items():
            if not done:
                llm.reset()  # type: ignore[no-untyped-call]
                llm._ctx.kv_cache_clear()  # type: ignore[no-untyped-call]
            llm.eval(tokens[done:start].tolist())
            image = images_of(self._prompt)[images.key_at(tokens, start)]
            image.encode()
            image.decode(raw_context(llm), 0, llm.n_tokens, llm.n_batch)
            llm.n_tokens, done = images.position(tokens, stop), stop
        return done
