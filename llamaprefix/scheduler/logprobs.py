"""Log probabilities of tokens, read from the logits as they pass, so that none need be kept."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.protocol import Logits


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens at its position, the best first


def logprob_of(token: int, logits: Logits, n_top: int) -> Logprob:
    """By the model's own distribution, before any bias, schema or sampling."""
    best = int(logits.argmax())
    total = logits.item(best) + float(np.log(np.exp(logits - logits[best]).sum()))
    ids = [best][:n_top]
    if n_top > 1:
        first = max(0, len(logits) - n_top)
        ids = sorted(np.argpartition(logits, first)[first:].tolist(), key=lambda i: -logits[i])
    return Logprob(
        token, logits.item(token) - total, tuple((i, logits.item(i) - total) for i in ids)
    )


class Logprobs:
    """Collects those of `tokens` from position `first` on. Give `take_rows` to a request."""

    def __init__(self, tokens: Tokens, first: int, n_top: int) -> None:
        self._tokens = tokens
        self._first = first
        self._n_top = n_top
        self._found: dict[int, Logprob] = {}

    def take_rows(self, start: int, rows: Logits) -> None:
        """The row at a position is the prediction of the next."""
        for position in range(max(start + 1, self._first), len(self._tokens)):
            if position > start + len(rows):
                break
            row = rows[position - 1 - start]
            self._found[position] = logprob_of(self._tokens.item(position), row, self._n_top)

    def result(self) -> list[Logprob]:
        return [self._found[position] for position in range(self._first, len(self._tokens))]
