"""The routing rule, with no Ray."""

from collections import Counter

import numpy as np

from llamaprefix.cache import fingerprints
from llamaprefix.cache.fingerprints import digest, route_of
from llamaprefix.core.routing import STRIDE, Route, Router
from llamaprefix.replay.null import TokenCache
from tests.support import ask, text

REPLICAS = "abcd"


def route(*parts, namespace=""):
    return route_of(namespace, np.array([t for part in parts for t in text(*part)], np.int32))


def send(router, each, end=True, stores=True):
    replica, request = router.rank(each, REPLICAS)[0], object()
    router.sent(replica, request, each, stores=stores)
    if end:
        router.ended(replica, request)
    return replica


def test_one_system_prompt_spreads_its_chats_and_each_chat_stays():
    router, chats = Router(), [[(0, 2000), (user, 200)] for user in range(1, 41)]
    homes = [send(router, route(*chat)) for chat in chats]
    assert max(Counter(homes).values()) <= 13
    for turn in range(5):
        for chat in chats:
            chat.append((turn, 70))
        assert [send(router, route(*chat)) for chat in chats] == homes


def test_a_request_gives_way_only_to_a_queue_that_costs_more_than_decoding():
    router = Router()
    home = send(router, route((1, 1000)))
    again = route((1, 1000), (2, 20))
    for request in range(2):
        router.sent(home, request, Route())
    assert router.rank(again, REPLICAS)[0] == home
    for request in range(2, 12):
        router.sent(home, request, Route())
    assert router.rank(again, REPLICAS)[0] != home
    for request in range(12):
        router.ended(home, request)
    router.sent(home, "long", route((3, 20_000)))
    assert router.rank(again, REPLICAS)[0] != home
    router.ended(home, "long")
    assert router.rank(again, REPLICAS)[0] == home


def test_requests_that_store_nothing_spread_and_leave_no_trace():
    router, chat = Router(), route((1, 1000))
    assert {send(router, chat, end=False, stores=False) for _ in REPLICAS} == set(REPLICAS)
    router = Router()
    router.sent("c", "private", chat, stores=False)
    router.ended("c", "private")
    assert router.rank(chat, REPLICAS) == list(REPLICAS)


def test_an_idle_replica_keeps_its_chat_however_much_is_new():
    router = Router()
    home = send(router, route((1, 400)))
    assert router.rank(route((1, 400), (2, 5000)), REPLICAS)[0] == home


def test_reports_overrule_old_choices_but_not_the_latest():
    router, chat = Router(), route((1, 1000))
    assert send(router, chat) == "a"
    router.report("c", frozenset(chat.prints[:8]))
    router.report("a", frozenset())  # it may have been taken before the request arrived
    assert router.rank(chat, REPLICAS)[0] == "a"
    router.report("a", frozenset())
    assert router.rank(chat, REPLICAS)[0] == "c"
    assert router.rank(chat, "ae") == ["e", "a"]


def test_a_digest_has_what_is_held_by_namespace_and_nothing_private(load):
    llm = load()
    for parts in ([(1, 100), (2, 500)], [(1, 100), (3, 100)]):
        ask(llm.with_cache(namespace="a"), text(*parts[0]) + text(*parts[1]), 1)
    stream = llm.with_cache(store=False)(text(4, 200), stream=True, logit_bias={258: -99})
    next(stream)
    held = [route((1, 100), part, namespace="a").prints for part in ((2, 500), (3, 100))]
    assert digest(llm._prefix_frames.backend.manager) == {*held[0], *held[1]}
    assert len(held[0]) == 600 // STRIDE and not {*held[0]} & {*route((1, 100), (2, 500)).prints}


def test_a_digest_is_bounded_and_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_PRINTS", 16)
    cache = TokenCache(10**6, 512)
    for seed in (1, 2, 3, 1):
        cache.serve(np.array(text(seed, 512), np.int32))
    assert digest(cache.loop.manager) == {*route((1, 512)).prints, *route((3, 512)).prints}
