"""Checking token ids, which llama.cpp would index its tables with."""

from __future__ import annotations

import numpy as np

from llamaprefix.core.images import FIRST_ID
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.errors import PromptError


def as_tokens(ids: object, n_vocab: int, images: object = None) -> Tokens:
    """The ids of images count as tokens only where the prompt has brought some `images`."""
    if type(ids) is list and len(ids) == 1 and type(ids[0]) is int and 0 <= ids[0] < n_vocab:
        return np.array(ids, np.int32)  # every generated token
    try:
        tokens = np.asarray(ids)
    except ValueError as error:
        raise PromptError("tokens must be a flat list of integers") from error
    if tokens.shape == (0,):
        return NO_TOKENS
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise PromptError(f"tokens must be a flat list of integers from 0 to {n_vocab - 1}")
    outside = (tokens < 0) | (tokens >= n_vocab)
    if images:
        outside &= (tokens < FIRST_ID) | (tokens >= 2**31)
    if outside.any():
        index = int(outside.argmax())
        raise PromptError(
            f"token {tokens[index]} at index {index} is out of range: "
            f"the vocabulary has ids from 0 to {n_vocab - 1}"
        )
    return tokens.astype(np.int32)
