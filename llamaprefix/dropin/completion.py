"""A completion, from its arguments to its chunks, in stock's shapes."""

from __future__ import annotations

import contextlib
import inspect
import random
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import StoppingCriteriaList

from llamaprefix.chat.completions import completion_head
from llamaprefix.chat.events import Json
from llamaprefix.core import images
from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.attributes import CallAttributes
from llamaprefix.dropin.call import Call
from llamaprefix.dropin.rendering import completion_tokens
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.engine.upstream import JINJAS_CRITERION
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import PromptError
from llamaprefix.model.model import Sampling
from llamaprefix.model.replies import bias_as_processor, reply_limit, stops_of, usage_of
from llamaprefix.scheduler.reply import Reply

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(StockLlama._create_completion).parameters.items()
    if parameter.default is not parameter.empty
}
_SAMPLING = _DEFAULTS.keys() & inspect.signature(StockLlama._init_sampler).parameters.keys()


class _EchoedIds(list[int]):
    """Upstream echoes by adding the reply's text to the prompt, which fails for a list of ids."""

    def __init__(self, ids: list[int], text: str) -> None:
        super().__init__(ids)
        self._text = text

    def __add__(self, reply: Any) -> Any:
        return self._text + reply


class Completion:
    """Runs one `create_completion`, by the quickest of three ways that its arguments allow.

    1. With no Python hook, the engine loop samples, detokenizes and stops it.
    2. With a hook, upstream's `generate` samples in the caller's thread, and we make the text.
    3. With `logprobs`, an empty prompt or a foreign detokenizer, upstream's code does it all.

    All three share batches, and give the same text for a seed. It runs inside the call's frame.
    """

    def __init__(self, llm: CallAttributes, call: Call, prompt: Any, arguments: Json) -> None:
        self._llm = llm
        self._backend = llm._prefix_frames.backend
        self._vocabulary = self._backend.model.vocabulary
        self._call = call
        self._prompt = prompt
        self._arguments = _DEFAULTS | arguments

    def chunks(self, *, is_overridden: bool, has_own_text: bool) -> Iterator[Any]:
        """`is_overridden` says that a subclass has a hand in generating."""
        llm, arguments, n_ctx = self._llm, self._arguments, self._backend.n_ctx
        arguments |= bias_as_processor(arguments, llm._n_vocab)
        ids = completion_tokens(llm, self._vocabulary, self._prompt, arguments["suffix"])
        max_tokens = reply_limit(len(ids), n_ctx, arguments["max_tokens"])
        if self._call.images and ids[-1] >= images.FIRST_ID:
            raise PromptError("the prompt must end with text, since an image gives no logits")
        if arguments["logprobs"] is not None or not len(self._prompt) or not has_own_text:
            yield from self._by_upstream(max_tokens)
            return

        tokens = as_tokens(ids, llm._n_vocab, self._call.images)
        self._begin(ids)
        self._call.reply = reply = Reply(
            self._vocabulary.pieces_with(self._call.markers),
            [stop.encode() for stop in stops_of(arguments)],
            max_tokens,
        )
        has_hooks = is_overridden or self._has_hooks(ids[-1])
        texts = self._by_generate(tokens, reply) if has_hooks else self._in_the_loop(tokens, reply)
        yield from self._as_chunks(texts, reply, images.n_cells(tokens))

    def _begin(self, ids: list[int]) -> None:
        llm, seed = self._llm, self._arguments["seed"]
        if ids[:2] == [llm.token_bos()] * 2:
            name = llm._model.token_get_text(ids[0])
            message = f'Detected duplicate leading "{name}" in prompt, which harms replies'
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if llm.verbose:
            llm._ctx.reset_timings()
        llm.set_seed(random.Random(llm._seed).randint(0, 2**32) if seed is None else seed)

    def _has_hooks(self, last_token: int) -> bool:
        """Whether any of the user's code, or state that only upstream's code keeps, is involved."""
        processors, criteria = self._arguments["logits_processor"] or (), self._criteria()
        return (
            not all(isinstance(each, QuickProcessor) for each in processors)
            or not all(self._never_stops(each, last_token) for each in criteria)
            or self._llm._prefix_loaded.keeps_every_row
            or self._call.external is not None
        )

    def _criteria(self) -> list[Any]:
        criteria = self._arguments["stopping_criteria"]
        if type(criteria) is StoppingCriteriaList:
            return criteria
        return [] if criteria is None else [criteria]

    def _never_stops(self, criterion: Any, last_token: int) -> bool:
        """Upstream gives every Jinja chat a criterion for tokens that end a reply anyway."""
        if getattr(criterion, "__qualname__", "") != JINJAS_CRITERION:
            return False
        ends = inspect.getclosurevars(criterion).nonlocals["self"].stop_token_ids
        piece_of = self._vocabulary.piece_of_reply
        is_known = all(0 <= token < self._llm._n_vocab for token in ends)
        return is_known and last_token not in ends and all(piece_of(end) is None for end in ends)

    def _in_the_loop(self, tokens: Tokens, reply: Reply) -> Generator[str, None, None]:
        sampler: Any = self._llm._init_sampler(**sampling_of(self._arguments))
        processors = self._arguments["logits_processor"]
        sampling = Sampling(
            pick=sampler.pick,
            reply=reply,
            forced=processors[0].forced if processors else None,
            on_sample=self._call.on_sample,
        )
        yield from self._backend.generate(
            self._call,
            tokens,
            sampling,
            self._llm.draft_model,
            streams=bool(self._arguments["stream"]),
        )
        self._call.sampler = sampler  # as in stock, a later `sample` goes on with it

    def _by_generate(self, tokens: Tokens, reply: Reply) -> Generator[str, None, None]:
        llm, criteria = self._llm, self._arguments["stopping_criteria"]
        for token in llm.generate(
            tokens.tolist(), stopping_criteria=criteria, **sampling_of(self._arguments)
        ):
            yield from reply.add(token)
            if reply.finish_reason is not None:
                break
        if criteria is not None and criteria(
            images.as_stock(llm._input_ids), self._backend.logits(self._call, -1)
        ):
            yield from reply.finish("stop")
        elif reply.finish_reason is None:
            yield from reply.finish("length")

    def _by_upstream(self, max_tokens: int) -> Iterator[Any]:
        """Upstream skips its limit while a character is unfinished, so `generate` is given one."""
        call, theirs = self._call, self._arguments["stopping_criteria"]
        call.tokens_left = max_tokens

        def has_ended(*seen: Any) -> bool:  # the one way to make upstream keep the text
            return call.tokens_left == 0 or (theirs is not None and theirs(*seen))

        arguments: Json = self._arguments | {"stopping_criteria": StoppingCriteriaList([has_ended])}
        chunk: Any
        prompt = self._prompt
        if arguments["echo"] and not isinstance(prompt, str):
            prompt = _EchoedIds(prompt, self._prompt_text())
        for chunk in StockLlama._create_completion(self._llm, prompt, **arguments):
            if call.tokens_left == 0 and chunk["choices"][0]["finish_reason"]:
                chunk["choices"][0]["finish_reason"] = "length"
            yield chunk

    def _prompt_text(self) -> str:
        if isinstance(self._prompt, str):
            return self._prompt
        return self._vocabulary.text(np.array(self._prompt, np.int32))

    def _as_chunks(
        self, texts: Generator[str, None, None], reply: Reply, n_prompt: int
    ) -> Iterator[Json]:
        llm, arguments = self._llm, self._arguments
        head = completion_head(llm.model_path if arguments["model"] is None else arguments["model"])

        def chunk(text: str, finish_reason: str | None = None) -> Json:
            choice = {"text": text, "index": 0, "logprobs": None, "finish_reason": finish_reason}
            return head | {"choices": [choice]}

        with contextlib.closing(texts):
            for text in texts:
                if arguments["stream"]:
                    yield chunk(text)
        if llm.verbose:
            llm._ctx.print_timings()
        if arguments["stream"]:
            yield chunk("", reply.finish_reason)
        else:
            text = self._prompt_text() + reply.text if arguments["echo"] else reply.text
            yield chunk(text, reply.finish_reason) | {"usage": usage_of(n_prompt, reply.n_tokens)}


def sampling_of(arguments: Json) -> Json:
    """Those of `generate`, from those of a completion."""
    given = _DEFAULTS | arguments
    return {"temp": given["temperature"], **{name: given[name] for name in _SAMPLING}}


def with_details(usage: Json, call: Call, *, drafts: bool) -> Json:
    """Add what the cache and the drafts saved, under OpenAI's names."""
    cached = call.report.cached_tokens if call.report else 0
    cached = min(cached, usage.get("prompt_tokens", cached))
    usage.setdefault("prompt_tokens_details", {"cached_tokens": cached})
    if drafts:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": call.n_accepted,
            "rejected_prediction_tokens": call.n_drafted - call.n_accepted,
        }
    return usage
