"""Routers on a real local Ray, and our rule on a recorded trace."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import report
from benchmarks.race import token_bytes
from benchmarks.script import Request, Script
from benchmarks.workloads import interleaved
from llamaprefix.cache.fingerprints import route_of
from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.renderer import Renderer
from llamaprefix.core.routing import Router
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.replay import policies
from llamaprefix.replay.fleet import replay_on
from llamaprefix.replay.trace import read_trace
from llamaprefix.serve.protocols.chat import Chat
from llamaprefix.serve.service import LocalService, Service
from llamaprefix.serve.settings import Settings
from llamaprefix.serve.tenants import Tenant
from llamaprefix.testing import tiny_model

_REPLICAS, _USERS, _TURNS, _AT_ONCE = 4, 48, 6, 4
_N_CTX, _RAM_TOKENS = 2048, 12_000
_ROUTERS = "ray.serve._private.request_router", "ray.serve.experimental.consistent_hash_router"
_OURS, _ONE = "llamaprefix's router", "one cache with the combined budget"
_FLEET_BLOCKS = 20_000


def routers() -> Iterator[bool]:
    from llamaprefix.serve.ray import application, cluster

    model = tiny_model()
    cache = {"ram": _RAM_TOKENS * token_bytes(model)}
    settings = Settings(str(model), {"n_ctx": _N_CTX, "n_threads": 1}, cache)
    combined = {"ram": _REPLICAS * cache["ram"], "pool_tokens": _REPLICAS * _N_CTX}
    with contextlib.closing(replace(settings, cache=combined).load()) as one:
        local = LocalService(one, settings)
        results = {_ONE: asyncio.run(_drive(lambda user: local, model))}
    with cluster.local_or_joined(None, _REPLICAS):
        for label, router in {
            "Ray's default router": f"{_ROUTERS[0]}.PowerOfTwoChoicesRequestRouter",
            "Ray's consistent hash, given session ids": f"{_ROUTERS[1]}.ConsistentHashRouter",
            _OURS: application.OUR_ROUTER,
        }.items():
            with cluster.deployed(settings, _REPLICAS, router=router) as service:
                with_ids = "session" in label
                results[label] = asyncio.run(_drive(_sessions(service, with_ids=with_ids), model))
    report.table(
        f"{_REPLICAS} replicas on Ray",
        ["", "Hit rate", "A repeated request, ms"],
        ([label, f"{rate:.1%}", f"{1000 * each:.1f}"] for label, (rate, each) in results.items()),
    )
    print(f"- Our own part, from the messages to a choice: {1000 * _choosing(model):.2f} ms")
    share = results[_OURS][0] / results[_ONE][0]
    yield report.target("Our hit rate, against one cache's", share, 0.95, at_least=True)


def _choosing(model: Path) -> float:
    """Seconds to tokenize a chat's last turn, hash it and rank the replicas, without Ray."""
    script, vocabulary, router = Script(model), Vocabulary.from_file(model), Router[int]()
    prompter = Prompter(vocabulary, partial(vocabulary.tokenize, namespace=""))
    requests = list(interleaved(script, rules=400, opening=400, turns=_TURNS, users=_USERS))
    seconds = []
    for number, request in enumerate(requests):
        started = time.perf_counter()
        route = route_of(
            "", Renderer(prompter, 2**20).request(request.arguments["messages"], None)[0]
        )
        chosen = router.rank(route, range(_REPLICAS))[0]
        router.sent(chosen, number, route)
        router.ended(chosen, number)
        seconds.append(time.perf_counter() - started)
    return median(seconds[-_USERS:])


def _sessions(service: Any, *, with_ids: bool) -> Callable[[int], Service]:
    def of_user(user: int) -> Any:
        own = copy.copy(service)
        own._streams = service._streams.options(session_id=str(user))
        return own

    return of_user if with_ids else lambda user: service


async def _drive(service_of: Callable[[int], Service], model: Path) -> tuple[float, float]:
    """The hit rate of the chats, and then the time of a request that decodes one token."""
    script, rng, slots = Script(model), random.Random(0), asyncio.Semaphore(_AT_ONCE)
    services = [service_of(user) for user in range(_USERS)]
    chats: list[list[Any]] = [[script.message("system", "rules", 400)] for _ in services]

    async def send(user: int, request: Request, **more: Any) -> Any:
        body = Chat.model_validate(request.arguments | {"stream": False} | more)
        async with slots:
            updates: Any = [e async for e in services[user].generate(Tenant(), body.request())]
            return updates[-1].events[-1].usage

    usages = []
    for turn in range(_TURNS):
        users = rng.sample(range(_USERS), _USERS)
        requests = {u: script.turn(chats[u], (u, turn), 40 if turn else 400) for u in users}
        usages += await asyncio.gather(*(send(*each) for each in requests.items()))
    seconds = []
    for _ in range(200):
        started = time.perf_counter()
        await send(0, requests[0], max_tokens=1)
        seconds.append(time.perf_counter() - started)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages), median(seconds)


def fleets(path: Path) -> None:
    trace, rows = read_trace(path), []
    capacity = _FLEET_BLOCKS * trace.block_tokens
    for count in (4, 16, 64):
        outcomes = (replay_on(trace, capacity, count, by_prefix=ours) for ours in (True, False))
        cells = ((f"{each.hit_rate:.1%}", f"{each.busiest:.2f}x") for each in outcomes)
        rows.append([count, *(cell for pair in cells for cell in pair)])
    rows.append([1, f"{trace.hit_rate(policies.ours(trace, capacity)):.1%}", "", "", ""])
    report.table(
        f"Simulated replicas that share {_FLEET_BLOCKS:,} blocks",
        ["Replicas", "Our hit rate", "Our busiest", "Ray's hit rate", "Ray's busiest"],
        rows,
    )
