"""Guessing how a text goes on from where its end has occurred before: suffix decoding.

Every earlier occurrence of the last few tokens votes for the token that followed it, and a longer
match has a heavier vote. There is no index to keep in step: a scan of a namespace's recent text
takes tens of microseconds.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llamaprefix.core.images import FIRST_ID
from llamaprefix.core.tokens import NO_TOKENS, Tokens

MOST_TOKENS = 2**18  # of one namespace
LONGEST_MATCH = 24
_ENTRY_BYTES = 256  # what a namespace's Python objects weigh, beside its name and tokens
_END = -1  # between two texts
_MOST_VOTERS = 24  # in each text
_BACKWARDS = np.arange(1, LONGEST_MATCH + 1)
_VOTE = [float(length**3) for length in range(LONGEST_MATCH + 1)]
_OWN_VOTE = 2.0  # the request's own text against the namespace's
_LENGTHS = (1, 2, 3, 4, 6, 9, 14, LONGEST_MATCH)
_PRIOR_OF_LENGTH = (0.1, 0.25, 0.4, 0.5, 0.62, 0.75, 0.85, 0.93)
_PRIOR_TRIALS, _MOST_TRIALS = 4.0, 200.0


class History:
    """The latest text of each namespace, within a budget. The namespace used longest ago goes."""

    def __init__(self, budget: int) -> None:
        self.nbytes = 0
        self._budget = budget
        self._texts: dict[str, Tokens] = {}

    def of(self, namespace: str) -> Tokens:
        return self._texts.get(namespace, NO_TOKENS)

    def add(self, namespace: str, tokens: Tokens) -> None:
        most = min(MOST_TOKENS, (self._budget - _weight(namespace, NO_TOKENS)) // 4)
        if most > 0:
            joined = np.concatenate([self.of(namespace), tokens, np.array([_END], np.int32)])
            text = joined[-most:].copy()
            self.forget(namespace)
            while self.nbytes + _weight(namespace, text) > self._budget and self._texts:
                self.forget(next(iter(self._texts)))
            self._texts[namespace] = text
            self.nbytes += _weight(namespace, text)

    def forget(self, namespace: str) -> None:
        if (text := self._texts.pop(namespace, None)) is not None:
            self.nbytes -= _weight(namespace, text)

    def namespaces(self) -> list[str]:
        return list(self._texts)

    def clear(self) -> None:
        self._texts, self.nbytes = {}, 0


def _weight(namespace: str, text: Tokens) -> int:
    return _ENTRY_BYTES + 4 * len(namespace) + text.nbytes


class Support(NamedTuple):
    """The evidence for a guessed token. Tokens with the same are taken to be as likely."""

    length: int  # an index into _LENGTHS, of the longest match that voted for it
    agreement: int  # 0 contested, 1 a clear majority, 2 the only voter, 3 several and unanimous
    is_own: bool


@dataclass
class Guess:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that all up to that one are sampled
    supports: list[Support | None] = field(default_factory=list)  # None for a token that is given

    def append(self, token: int, chance: float, support: Support | None = None) -> None:
        self.tokens.append(token)
        self.chances.append(chance * (self.chances[-1] if self.chances else 1.0))
        self.supports.append(support)


class _Voter(NamedTuple):
    length: int
    is_own: bool
    following: list[int]


class Guesser:
    """Makes guesses, and learns how often each kind of `Support` turns out right."""

    def __init__(self) -> None:
        self._counts: dict[Support, tuple[float, float]] = {}  # right, and tried

    def extend(
        self, guess: Guess, tokens: Tokens, history: Tokens, most: int, least_chance: float
    ) -> None:
        """Add what may follow `tokens`, until `guess` has `most`, or has become too unlikely."""
        count = most - len(guess.tokens)
        if count > 0:
            voters = _voters(history, tokens, count, is_own=False)
            voters += _voters(tokens, tokens, count, is_own=True)
            for token, support in _vote(voters, count):
                right, tried = self._counts_of(support)
                guess.append(token, right / tried, support)
                if guess.chances[-1] < least_chance:
                    break

    def learn(self, guess: Guess, sampled: Sequence[int]) -> None:
        """A guess need not have been verified: its first token is always put to the test."""
        for token, support, truth in zip(guess.tokens, guess.supports, sampled, strict=False):
            if support is not None:
                right, tried = self._counts_of(support)
                fade = min(1.0, _MOST_TRIALS / tried)
                self._counts[support] = fade * right + (token == truth), fade * tried + 1
            if token != truth:
                break

    def _counts_of(self, support: Support) -> tuple[float, float]:
        prior = _PRIOR_OF_LENGTH[support.length] * (1.0 if support.agreement else 0.6)
        return self._counts.get(support) or (prior * _PRIOR_TRIALS, _PRIOR_TRIALS)


def _voters(text: Tokens, tokens: Tokens, count: int, *, is_own: bool) -> list[_Voter]:
    """The places in `text` that end most like `tokens`, the latest last."""
    ends = (text[:-1] == tokens[-1]).nonzero()[0] + 1
    for back in range(2, min(LONGEST_MATCH, len(tokens)) + 1):
        if len(ends) <= _MOST_VOTERS:
            break
        closer = ends[text.take(ends - back, mode="clip") == tokens[-back]]
        if not len(closer):
            break
        ends = closer
    if not len(ends := ends[-_MOST_VOTERS:]):
        return []
    ending = tokens[: -LONGEST_MATCH - 1 : -1]
    same = text.take(ends[:, None] - _BACKWARDS[: len(ending)], mode="clip") == ending
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
    return [
        _Voter(length, is_own, text[end : end + count].tolist())
        for length, end in zip(lengths.tolist(), ends.tolist(), strict=True)
    ]


def _vote(voters: list[_Voter], count: int) -> Iterator[tuple[int, Support]]:
    """Each token is chosen by the voters who agreed with all before it."""
    for step in range(count):
        voters = [
            v for v in voters if step < len(v.following) and 0 <= v.following[step] < FIRST_ID
        ]
        if not voters:
            return
        votes: defaultdict[int, float] = defaultdict(float)
        for length, is_own, following in reversed(voters):  # so that the latest wins a tie
            weight = _VOTE[min(length + step, LONGEST_MATCH)]
            votes[following[step]] += weight * _OWN_VOTE if is_own else weight
        token = max(votes, key=votes.__getitem__)
        voters = [voter for voter in voters if voter.following[step] == token]
        if len(votes) > 1:
            agreement = int(votes[token] > 0.8 * sum(votes.values()))
        else:
            agreement = 2 + (len(voters) > 1)
        longest, is_own = max(voter[:2] for voter in voters)
        yield token, Support(bisect.bisect(_LENGTHS, longest + step) - 1, agreement, is_own)
