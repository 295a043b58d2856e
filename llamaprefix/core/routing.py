"""Choosing the replica for a request, from hashes of its prefixes and no session id.

A *fingerprint* is the hash of a prefix that ends at a multiple of `STRIDE` tokens. A request goes
where it costs the least: the tokens that the replica lacks, and the work in its queue.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)

STRIDE = 64
RUNNING_TOKENS = 128  # what each request in a queue costs a newcomer, beyond its prompt
# Only this share of a queued prompt counts: it is read in chunks beside the newcomer, while
# decoding a prefix again elsewhere delays others too, and takes room from their chats.
_PROMPT_SHARE = 0.125
_MOST_ROOM = 256  # to fill the replicas evenly, a request gives up at most so many cached tokens
_REMEMBERED = 2**16  # fingerprints, in each of the router's own tables
_REPORTS = 2  # a choice is remembered until so many reports have come since
_LOST_REPORTS = 300  # a request that has been queued for so many has ended unheard
_FEW_FORKS = 3  # a prefix that more requests part from is worth having on every replica
_FADE = 0.99  # of the tokens sent to a replica, for each request to any


@dataclass(frozen=True)
class Route:
    prints: Sequence[int] = ()
    length: int = 0


@dataclass(frozen=True)
class _Queued:
    route: Route
    missing: float  # tokens
    reports: int  # that had come when it was sent


@dataclass
class _Replica:
    held: frozenset[int] = frozenset()
    reports: int = 0
    sent: dict[int, int] = field(default_factory=dict)  # and the reports that had come by then
    queue: dict[Hashable, _Queued] = field(default_factory=dict)
    filled: float = 0.0  # new tokens that it was sent of late

    def depth(self, prints: Sequence[int]) -> int:
        return bisect.bisect(prints, False, key=lambda p: p not in self.held and p not in self.sent)

    def remember(self, route: Route) -> None:
        self.sent.update(dict.fromkeys(route.prints, self.reports))
        _trim(self.sent)


class Router(Generic[R]):
    def __init__(self, stride: float = STRIDE) -> None:
        """`stride` is the tokens that a fingerprint stands for."""
        self._stride = stride
        self._replicas: dict[R, _Replica] = {}
        self._forks: dict[int, int] = {}  # how many new ways have gone on from a fingerprint

    def report(self, replica: R, held: frozenset[int]) -> None:
        """What the replica really holds. It overrules our older guesses."""
        known = self._replicas.setdefault(replica, _Replica())
        known.held, known.reports = held, known.reports + 1
        known.sent = {p: at for p, at in known.sent.items() if at + _REPORTS > known.reports}
        oldest = known.reports - _LOST_REPORTS
        known.queue = {key: each for key, each in known.queue.items() if each.reports > oldest}

    def rank(self, route: Route, replicas: Iterable[R]) -> list[R]:
        """The replicas, best first. Any that is not among them is forgotten."""
        self._replicas = {name: self._replicas.get(name) or _Replica() for name in replicas}
        mean = sum(each.filled for each in self._replicas.values()) / len(self._replicas) or 1.0
        by_depth = self._missing(route)
        missing = {n: by_depth[each.depth(route.prints)] for n, each in self._replicas.items()}
        room = min(_MOST_ROOM, *missing.values())

        def cost(name: R) -> tuple[float, float]:
            replica = self._replicas[name]
            rent = room * min(1.0, replica.filled / mean - 1) / 2  # dearer where more went
            queue = _PROMPT_SHARE * sum(each.missing for each in replica.queue.values())
            queue += RUNNING_TOKENS * len(replica.queue)
            return missing[name] + queue + rent, replica.filled

        return sorted(self._replicas, key=cost)

    def sent(self, name: R, request: Hashable, route: Route, *, stores: bool = True) -> None:
        """A request that stores nothing counts only while it is in the queue."""
        replica = self._replicas.setdefault(name, _Replica())
        missing = route.length - self._stride * replica.depth(route.prints)
        replica.queue[request] = _Queued(route if stores else Route(), missing, replica.reports)
        if not stores:
            return
        known = max(each.depth(route.prints) for each in self._replicas.values())
        if 0 < known < len(route.prints):
            parting = route.prints[known - 1]
            self._forks[parting] = self._forks.pop(parting, 0) + 1
            _trim(self._forks)
        for each in self._replicas.values():
            each.filled *= _FADE ** (1 / math.sqrt(len(self._replicas)))
        replica.filled += missing
        replica.remember(route)

    def ended(self, name: R, request: Hashable) -> None:
        if (replica := self._replicas.get(name)) and request in replica.queue:
            replica.remember(replica.queue.pop(request).route)

    def _missing(self, route: Route) -> list[float]:
        """For each depth that a replica may have, what the rest costs. A much shared prefix costs
        little, or one system prompt would draw every chat to the replica that saw it first."""
        forks = itertools.accumulate((self._forks.get(p, 0) for p in reversed(route.prints)), max)
        weights = (self._stride * (_FEW_FORKS / max(_FEW_FORKS, count)) ** 2 for count in forks)
        tail = max(0.0, route.length - self._stride * len(route.prints))
        return list(itertools.accumulate(weights, initial=tail))[::-1]


def _trim(table: dict[R, int]) -> None:
    if len(table) > _REMEMBERED:
        for key in list(itertools.islice(table, len(table) - _REMEMBERED // 2)):
            del table[key]
