"""A trace on several replicas, under the real routing rule and a simple model of time.

Each replica reads its prompts one after another, at a rate that would keep the whole fleet just
busy if nothing were cached. Replies take no time, and no replica has a disk.
"""

from __future__ import annotations

import heapq
import random
from dataclasses import dataclass

from llamaprefix.cache.fingerprints import digest, route_of
from llamaprefix.core.routing import STRIDE, Route, Router
from llamaprefix.core.span import BLOCK_TOKENS
from llamaprefix.replay.policies import token_cache
from llamaprefix.replay.trace import Trace

_REPORT_SECONDS = 60  # longer than a server's, or the reports would take most of the run


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    busiest: float  # the tokens that the busiest replica decoded, against the mean


def replay_on(trace: Trace, capacity: int, replicas: int, *, by_prefix: bool) -> Outcome:
    """`capacity` is for all of them. The other rule is Ray's own: the less busy of two."""
    caches = [token_cache(trace, capacity // replicas) for _ in range(replicas)]
    router, rng = Router[int](STRIDE * trace.block_tokens / BLOCK_TOKENS), random.Random(0)
    times = [prompt.seconds for prompt in trace.prompts]
    seconds_a_token = (max(times) - min(times)) * replicas / sum(p.length for p in trace.prompts)
    running, free_at = dict.fromkeys(range(replicas), 0), [0.0] * replicas
    ends: list[tuple[float, int, int]] = []
    decoded, reused, reported = [0] * replicas, [], min(times)
    for number, prompt in enumerate(trace.prompts):
        while ends and ends[0][0] <= prompt.seconds:
            _, replica, request = heapq.heappop(ends)
            running[replica] -= 1
            router.ended(replica, request)
        pages = trace.pages(prompt)
        if by_prefix:
            if prompt.seconds - reported >= _REPORT_SECONDS:
                reported = prompt.seconds
                for replica, cache in enumerate(caches):
                    router.report(replica, digest(cache.loop.manager))
            route = Route(route_of("", pages).prints, prompt.length)
            router.sent(replica := router.rank(route, range(replicas))[0], number, route)
        else:
            replica = min(rng.sample(range(replicas), min(2, replicas)), key=running.__getitem__)
        reused.append(trace.tokens(prompt, caches[replica].serve(pages)))
        decoded[replica] += (missing := prompt.length - reused[-1])
        free_at[replica] = max(free_at[replica], prompt.seconds) + missing * seconds_a_token
        running[replica] += 1
        heapq.heappush(ends, (free_at[replica], replica, number))
    return Outcome(trace.hit_rate(reused), max(decoded) * replicas / max(1, sum(decoded)))
