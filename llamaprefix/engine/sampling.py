"""Running llama.cpp's sampler chain on a copy of the logits, without the context."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama import LogitsProcessor
from numpy.typing import NDArray

from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.upstream import LlamaSampler
from llamaprefix.errors import SamplingError

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_STOCK_TOP_K = inspect.signature(StockLlama._init_sampler).parameters["top_k"].default
_PILES, _LEAST_VOCAB = 512, 4096


@functools.cache
def _every_id(n_vocab: int) -> NDArray[np.int32]:
    return np.arange(n_vocab, dtype=np.int32)


class QuickProcessor:
    """A logits processor of our own, which may run in the engine loop: it calls no user's code."""

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        raise NotImplementedError

    def forced(self, tokens: Tokens) -> list[int]:
        """The tokens that it will leave no choice about after `tokens`, as far as it knows."""
        return []


class Bias(QuickProcessor):
    def __init__(self, biases: Mapping[Any, float], n_vocab: int) -> None:
        by_id = {int(token): float(bias) for token, bias in biases.items()}
        for token in by_id:
            if not 0 <= token < n_vocab:
                raise SamplingError(
                    f"logit_bias has token {token}, but ids go from 0 to {n_vocab - 1}"
                )
        self._ids = np.array(list(by_id), np.intp)
        self._biases = np.array(list(by_id.values()), np.float32)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        logits[self._ids] += self._biases
        return logits


def stock_chain(n_vocab: int, seed: int, penalty_window: int, **settings: Any) -> LlamaSampler:
    """The chain that stock builds for those arguments of `generate`, without a `Llama`."""
    owner: Any = SimpleNamespace(_n_vocab=n_vocab, _seed=seed, last_n_tokens_size=penalty_window)
    return cast(LlamaSampler, StockLlama._init_sampler(owner, **settings))


class Sampler:
    """One request's logits processors, and the chain that stock builds from `settings`.

    Where the chain starts with top-k, it is given only a shortlist.
    """

    def __init__(
        self,
        chain: LlamaSampler,
        n_vocab: int,
        settings: Mapping[str, Any],
        processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        top_k, has_grammar = (
            settings.get("top_k", _STOCK_TOP_K),
            settings.get("grammar") is not None,
        )
        count = api.llama_sampler_chain_n(chain.sampler)
        links = [api.llama_sampler_chain_get(chain.sampler, link) for link in range(count)]
        if not all(links):
            raise SamplingError("llama.cpp could not parse the grammar")
        self.chain = chain
        self._processors = processors
        self._has_grammar = has_grammar
        self._ids = _every_id(n_vocab)
        self._candidates = np.empty(n_vocab, _CANDIDATE)
        self._columns = [self._candidates[name] for name in ("id", "logit", "p")]
        self._data = self._candidates.ctypes.data_as(api.llama_token_data_p)
        names = (api.llama_sampler_name(link) for link in links)
        first = next((name for name in names if not name.startswith(b"?")), b"")  # ? is unused
        self._is_greedy = first.lstrip(b"+-") == b"greedy" and not has_grammar
        keeps = top_k if first.lstrip(b"+-") == b"top-k" else 0
        self._keeps = keeps if n_vocab >= _LEAST_VOCAB and keeps <= _PILES // 4 else 0

    def pick(self, tokens: Tokens, logits: Logits) -> int:
        """Sample the token that follows `tokens`. `logits` is left as it is."""
        if self._processors:
            logits = logits.copy()
            for processor in self._processors:
                logits[:] = processor(tokens, logits)
        token = int(logits.argmax()) if self._is_greedy else None
        if token is None or math.isnan(logits.item(token)):  # llama.cpp passes over a NaN
            token = self._apply(logits)
        api.llama_sampler_accept(self.chain.sampler, token)
        return token

    def _apply(self, logits: Logits) -> int:
        ids = self._shortlist(logits) if self._keeps else None
        ids, logits = (self._ids, logits) if ids is None else (ids, logits[ids])
        for column, values in zip(self._columns, (ids, logits, 0), strict=True):
            column[: len(ids)] = values
        array = api.llama_token_data_array(self._data, len(ids), -1, False)
        api.llama_sampler_apply(self.chain.sampler, ctypes.byref(array))
        if not 0 <= array.selected < array.size:
            raise SamplingError("the sampler chose no token")
        chosen = array.data[array.selected]
        if self._has_grammar and not chosen.logit > -math.inf:  # accepting it would abort
            raise SamplingError("no token is left that both the grammar and the logits allow")
        return cast(int, chosen.id)

    def _shortlist(self, logits: Logits) -> NDArray[np.int32] | None:
        """A few tokens that include all which the chain's first link would keep.

        If k piles each have a logit that high, so do the best k. None means that some are tied,
        and then only the whole list gives stock's order.
        """
        bests = logits[: len(logits) // _PILES * _PILES].reshape(-1, _PILES).max(axis=0)
        ids = np.flatnonzero(logits >= np.partition(bests, -self._keeps)[-self._keeps])
        is_clear = self._keeps <= len(ids) <= _PILES and len(set(logits[ids].tolist())) == len(ids)
        return ids.astype(np.int32) if is_clear else None
