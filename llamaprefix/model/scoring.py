"""How likely the model finds a given text, without `logits_all` and without decoding twice."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from llamaprefix.cache.reporting import Prompt
from llamaprefix.core.branch import Handle
from llamaprefix.core.tokens import Tokens, common_prefix
from llamaprefix.engine.projector import Images
from llamaprefix.insight.places import Chat
from llamaprefix.model.options import Options
from llamaprefix.report import Report, Score
from llamaprefix.scheduler import upkeep
from llamaprefix.scheduler.logprobs import Logprob, Logprobs
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.request import Params, Request

_MOST_PROMPTS, _MOST_VALUES = 16, 2**17  # remembered; a value takes about 130 bytes


class _Scored(NamedTuple):
    namespace: str
    epoch: int
    tokens: Tokens
    n_top: int
    logprobs: list[Logprob]  # from the second token on


class Scorer:
    """Scores continuations and whole prompts. Any thread may call it.

    It owns the log probabilities of the last few whole prompts: a cache hit brings no logits, so
    without them a prompt could reuse nothing.
    """

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._scored: deque[_Scored] = deque(maxlen=_MOST_PROMPTS)

    def continuations(
        self,
        options: Options,
        prompt: Tokens,
        images: Images,
        continuations: Sequence[Tokens],
        chat: Chat,
    ) -> list[Score]:
        """Each is decoded on the prompt's own cells, and removed again."""
        handle, length = options.handle(), len(prompt)
        manager, scores = self._loop.manager, []
        upkeep.prepare(self._loop)
        try:
            opening = self._evaluate(options, handle, prompt, length - 1, chat, images=images)
            assert opening.logits is not None
            for continuation in continuations:
                tokens = np.concatenate([prompt, continuation])
                logprobs = Logprobs(tokens, length, n_top=1)
                logprobs.take_rows(length - 1, opening.logits[None])
                if len(continuation) > 1:  # the last token's own logits are not needed
                    params = Params(
                        images=images, on_rows=logprobs.take_rows, cancel=options.cancel
                    )
                    self._loop.evaluate(Request(handle, tokens[:-1], length, params, length))
                    manager.call(lambda: manager.rewind(handle, length))
                scores.append(_score(logprobs.result()))
        finally:
            self._loop.release(handle)
        return scores

    def whole(self, options: Options, tokens: Tokens, n_top: int) -> tuple[list[Logprob], Report]:
        """Of every token but the first."""
        manager, remembered, handle = self._loop.manager, self._scored, options.handle()
        upkeep.prepare(self._loop)
        epoch = manager.epoch(options.namespace)
        known = self._known(options.namespace, epoch, tokens, n_top) if options.reuse else []
        logprobs = Logprobs(tokens, 1 + len(known), n_top)
        try:
            request = self._evaluate(options, handle, tokens, len(known), Chat(), logprobs)
        finally:
            self._loop.release(handle)
        result = known + logprobs.result()
        if options.store and not manager.deletions.overtook(handle):
            remembered.append(_Scored(options.namespace, epoch, tokens, n_top, result))
            while (
                sum(len(each.tokens) * (1 + each.n_top) for each in list(remembered)) > _MOST_VALUES
            ):
                remembered.popleft()
        return result, request.report(Chat())

    def forget(self, is_deleted: Callable[[str], bool]) -> None:
        kept = (each for each in list(self._scored) if not is_deleted(each.namespace))
        self._scored = deque(kept, _MOST_PROMPTS)

    def _known(self, namespace: str, epoch: int, tokens: Tokens, n_top: int) -> list[Logprob]:
        key = namespace, epoch, n_top
        ours = (s for s in list(self._scored) if (s.namespace, s.epoch, s.n_top) == key)
        prefixes = (
            each.logprobs[: max(0, common_prefix(each.tokens, tokens) - 1)] for each in ours
        )
        return max(prefixes, key=len, default=[])

    def _evaluate(
        self,
        options: Options,
        handle: Handle,
        tokens: Tokens,
        limit: int,
        chat: Chat,
        logprobs: Logprobs | None = None,
        images: Images | None = None,
    ) -> Request:
        params = Params(
            images=images or {},
            prompt=Prompt(reuse=options.reuse, stable=len(tokens), may_shift=False),
            on_rows=logprobs.take_rows if logprobs else None,
            on_progress=options.on_progress,
            cancel=options.cancel,
        )
        request = Request(handle, tokens, limit if options.reuse else 0, params)
        self._loop.evaluate(request)
        if options.on_report is not None:
            options.on_report(request.report(chat))
        return request


def _score(logprobs: list[Logprob]) -> Score:
    values = tuple(each.logprob for each in logprobs)
    is_greedy = all(each.logprob >= each.top[0][1] for each in logprobs)
    return Score(logprob=float(sum(values)), token_logprobs=values, is_greedy=is_greedy)
