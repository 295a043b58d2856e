"""Running llama.cpp's sampler chain on a copy of the logits, without the context."""

from __future__ import annotations

import ctypes
import math
from typing import cast

import numpy as np
from llama_cpp import llama_cpp as api
from llama_cpp._internals import LlamaSampler

from llamaprefix.engine.context import Logits
from llamaprefix.errors import SamplingError

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Chain:
    def __init__(self, sampler: LlamaSampler, n_vocab: int, *, has_grammar: bool) -> None:
        links = range(api.llama_sampler_chain_n(sampler.sampler))
        if not all(api.llama_sampler_chain_get(sampler.sampler, link) for link in links):
            raise SamplingError("llama.cpp could not parse the grammar")
        self._sampler = sampler
        self._has_grammar = has_grammar
        blank = np.zeros(n_vocab, _CANDIDATE)
        blank["id"] = np.arange(n_vocab)
        self._blank = blank.view(np.uint8)
        self._candidates = np.empty_like(blank)
        self._bytes, self._logits = self._candidates.view(np.uint8), self._candidates["logit"]
        self._data = self._candidates.ctypes.data_as(api.llama_token_data_p)

    def choose(self, logits: Logits) -> int:
        self._bytes[:], self._logits[:] = self._blank, logits
        array = api.llama_token_data_array(self._data, len(self._candidates), -1, False)
        api.llama_sampler_apply(self._sampler.sampler, ctypes.byref(array))
        if not 0 <= array.selected < array.size:
            raise SamplingError("the sampler chose no token")
        chosen = array.data[array.selected]
        if self._has_grammar and not chosen.logit > -math.inf:  # accepting it would abort
            raise SamplingError("no token is left that both the grammar and the logits allow")
        token = cast(int, chosen.id)
        api.llama_sampler_accept(self._sampler.sampler, token)
        return token
