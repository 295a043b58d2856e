"""The eviction policy: least hit density (LHD), with hazard rates learnt from the traffic.

A span's *hit density* is the hits that keeping it can still earn, per request that it waits. The
lowest is evicted. For each group of ghost entries a life table says how many of those that had
been idle so long came back next, and the density is the best such ratio over any further stay.
Time is counted in requests. With no history all groups are alike, which is least recently used.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from llamaprefix.core.ghosts import LEVELS, SHARED, SORTS, Access, GhostTable
from llamaprefix.core.span import Span
from llamaprefix.core.tokens import Tokens

Floats = NDArray[np.float64]
Rank = tuple[float, int]
HIGHEST: Rank = (math.inf, 0)
_GROUPS = LEVELS * SORTS

_HORIZON = 2**14  # what has been idle for longer is worth nothing
_EDGES = np.unique([0, *(round(2 ** (half / 2)) for half in range(29))])
_BIN_OF = np.repeat(np.arange(len(_EDGES) - 1), np.diff(_EDGES))
_FADE = 0.5 ** (np.arange(_HORIZON) / (_HORIZON // 2))  # older requests count for less
_REFIT_EVERY = 8, 64  # at first, and later

# How many requests' worth of evidence it takes to move each estimate half way from its prior.
_TRUST_AGE, _TRUST_FACTOR = 16, 4
_TRUST_GROUP = np.array([[200.0]] * SHARED + [[20.0]])  # shared pages have curves of their own
_PRIOR_HAZARD, _MOST_HAZARD = 0.05, 0.5
_PRIOR_OF_LEVEL = np.array([[1.0], *[[4.0]] * (LEVELS - 1)])


class Policy:
    """Ranks spans for eviction. It owns the ghost entries, and is shown each prompt once."""

    def __init__(self) -> None:
        self._ghost_table = GhostTable()
        self._idle = np.zeros((_HORIZON, _GROUPS), np.float32)  # ghosts not yet back, by request
        self._waiting = np.zeros((len(_EDGES) - 1, _GROUPS))  # the same, by age
        self._hits = np.zeros((_GROUPS, len(_EDGES) - 1))
        self._ghosts = 0.0  # that a request leaves, on average of late
        self._fitted = 0
        self._worth: list[list[float]] = [[0.0] * len(_EDGES)] * _GROUPS

    @property
    def now(self) -> int:
        return self._ghost_table.requests

    def rank(self, span: Span) -> Rank:
        """The leaf with the lowest rank is evicted first. In a group, that is the oldest."""
        age = self._ghost_table.requests - span.used
        if span.dead or age >= _HORIZON:
            return -1.0, span.used
        return self._worth[span.group][_BIN_OF.item(age)], span.used

    def peek(self, namespace: str, prompt: Tokens) -> Access:
        return self._ghost_table.recognise(namespace, prompt).access

    def access(
        self, namespace: str, prompt: Tokens, stored: bool = True, retains: bool = False
    ) -> Access:
        """With `retains`, a new prompt counts as a chat that has come back once already."""
        access, returned = self._ghost_table.access(namespace, prompt, stored, int(retains))
        ghosts = np.frombuffer(access.groups, np.uint8)
        crossing = self._idle[(self.now - _EDGES) % _HORIZON]  # each is now an edge's age
        crossing[0] = self._idle[self.now % _HORIZON] = np.bincount(ghosts, minlength=_GROUPS)
        self._waiting += crossing[:-1] - crossing[1:]
        if len(returned := returned[self.now - returned["request"] < _HORIZON]):
            ages, groups = self.now - returned["request"], returned["group"]
            np.subtract.at(self._idle, (returned["request"] % _HORIZON, groups), np.float32(1))
            np.subtract.at(self._waiting, (_BIN_OF[ages], groups), 1.0)
            np.add.at(self._hits, (groups, _BIN_OF[ages]), _FADE[ages])
        self._ghosts += (len(ghosts) - self._ghosts) / min(self.now, _HORIZON // 2)
        soon, late = _REFIT_EVERY
        if self.now == 1 or self.now - self._fitted >= min(max(soon, self.now // soon), late):
            self._fit()
        return access

    def _fit(self) -> None:
        self._hits *= _FADE[self.now - self._fitted]
        self._fitted = self.now
        waiting = self._waiting.T * _FADE[(_EDGES[:-1] + _EDGES[1:]) // 2]
        at_risk = np.cumsum((self._hits + waiting)[:, ::-1], axis=1)[:, ::-1] - waiting / 2
        shape = LEVELS, SORTS, -1
        hazard = _hazards(self._hits.reshape(shape), at_risk.reshape(shape), self._ghosts)
        self._worth = _best_rates(hazard.reshape(_GROUPS, -1)).tolist()


def _hazards(hits: Floats, at_risk: Floats, request: float) -> Floats:
    """The chance to come back at each age: one curve for all, times a factor for the level and
    one for the sort, and only with much evidence a group's own."""

    def estimate(
        events: Floats, trials: Floats, prior: Floats | float, trust: Floats | int
    ) -> Floats:
        return (events + prior * trust * request) / (trials + trust * request)

    own = (slice(None), slice(SHARED))  # a system prompt's returns say nothing about a chat's
    curve = estimate(hits[own].sum((0, 1)), at_risk[own].sum((0, 1)), _PRIOR_HAZARD, _TRUST_AGE)
    seen, expected = hits.sum(2), (at_risk * curve).sum(2)
    by_level = estimate(
        seen[own].sum(1)[:, None], expected[own].sum(1)[:, None], _PRIOR_OF_LEVEL, _TRUST_FACTOR
    )
    by_sort = estimate(seen.sum(0), (expected * by_level).sum(0), 1, _TRUST_FACTOR)
    typical = np.minimum((by_level * by_sort)[..., None] * curve, _MOST_HAZARD)
    return np.minimum(estimate(hits, at_risk, typical, _TRUST_GROUP), _MOST_HAZARD)


def _best_rates(hazard: Floats) -> Floats:
    """For each age, the best ratio of hits to waiting over any further stay. It never rises."""
    left = np.cumprod(np.pad(1 - hazard, ((0, 0), (1, 0)), constant_values=1), axis=1)
    waited = np.cumsum((left[:, 1:] + left[:, :-1]) / 2 * np.diff(_EDGES), axis=1)
    rates, before = np.empty_like(hazard), np.zeros((len(hazard), 1))
    for age in range(hazard.shape[1]):
        hits, stay = left[:, age, None] - left[:, age + 1 :], waited[:, age:] - before
        rates[:, age], before = (hits / (stay + 1e-12)).max(axis=1), waited[:, age, None]
    return np.minimum.accumulate(rates, axis=1)
