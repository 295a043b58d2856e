"""Two replicas on a real local Ray."""

import contextlib
import ipaddress
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from llamaprefix.cache.fingerprints import route_of
from llamaprefix.core.routing import Router
from tests.serve.process import serving
from tests.support import EOS, WAIT, optional, stock, system, text, until, user, words

pytestmark = pytest.mark.xdist_group("ray")
RULES = system(words(0, 400))
NO_END = {"logit_bias": {str(EOS): -100}}


@pytest.fixture(scope="module")
def psutil():
    optional("ray")
    return optional("psutil")


@pytest.fixture(scope="module")
def server(psutil, tmp_path_factory):
    keys = ("--api-key", "red", "--api-key", "blue", "--metrics-key", "all")
    with serving("--replicas", 2, "--directory", tmp_path_factory.mktemp("kv"), *keys) as server:
        yield server
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(2 * WAIT) == 0
        assert not psutil.wait_procs(family, WAIT)[1]


def by_replica(server, name):
    wanted = (s for s in server.samples("all") if s.name == f"llamaprefix_cache_{name}")
    return {sample.labels["replica"]: sample.value for sample in wanted}


def chat(client, messages, **arguments):
    arguments = {"model": "any", "max_tokens": 4, "temperature": 0, **NO_END, **arguments}
    return client.chat.completions.create(messages=messages, **arguments)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.sweep
def test_chats_spread_over_the_replicas_and_each_returns_to_its_own(server):
    client, before = server.client("red"), by_replica(server, "entries")
    chats = [[RULES, user(words(seed, 300))] for seed in range(1, 11)]
    replies = [chat(client, messages) for messages in chats]
    assert min(count - before[name] for name, count in by_replica(server, "entries").items()) >= 3
    expected = stock(flash_attn=True).create_chat_completion(
        chats[0], max_tokens=4, temperature=0, **NO_END
    )
    assert replies[0].choices[0].message.content == expected["choices"][0]["message"]["content"]
    for messages, reply in zip(chats, replies, strict=True):
        messages += [
            {"role": "assistant", "content": reply.choices[0].message.content},
            user("So?"),
        ]
        _, report = server.send("/cache/lookup", {"messages": messages}, "red")
        assert report["engine_tokens"] + report["ram_tokens"] > reply.usage.prompt_tokens
        *_, last = chat(client, messages, stream=True, stream_options={"include_usage": True})
        assert cached(last) > reply.usage.prompt_tokens


def test_short_chats_spread_and_stay_while_all_replicas_are_asked_for_metrics(server):
    """One fingerprint is worth less than one request in a queue, so a miscount can move a chat."""
    client, is_done = server.client("red"), threading.Event()
    before = by_replica(server, "entries")

    def scrape():
        while not is_done.is_set():
            server.samples("all")

    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(scrape)
        try:
            for number in range(30):
                messages = [user(f"{number:02}" * 50)]
                chat(client, messages)
                assert cached(chat(client, messages)) == 118
        finally:
            is_done.set()
        scraping.result()
    assert min(count - before[name] for name, count in by_replica(server, "entries").items()) >= 12


def test_keys_namespaces_and_limits_are_the_single_server_s(server):
    messages, salt = [user(words(20, 300))], {"extra_body": {"cache_salt": "other"}}
    red, blue = server.client("red"), server.client("blue")
    chat(red, messages)
    assert cached(chat(blue, messages)) == cached(chat(red, messages, **salt)) == 0
    assert cached(chat(red, messages)) > 300
    assert "other" not in server.send("/cache/picture", key="blue")[1]
    assert server.send("/cache/picture", key="red")[1].count("Replica ") == 2
    assert server.send("/v1/completions", {"prompt": "a"})[0] == 401
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="messages: Requested tokens"):
            chat(red, [user("a" * 9000)], stream=stream)


def test_pin_and_forget_reach_every_replica(server):
    body = {"prompt": words(21, 200), "cache_salt": "pinned here"}

    def count(word):
        return server.send("/cache/picture", key="blue")[1].count(word)

    assert server.send("/cache/pin", body, "blue") == (200, {"pinned": True})
    assert count(", pinned") == 2
    assert server.send("/cache/forget", body, "blue") == (200, {"removed_tokens": 200})
    assert count("pinned") == server.send("/cache/lookup", body, "blue")[1]["cached_tokens"] == 0


def test_clear_reaches_every_replica_and_the_page_has_them_all(server):
    body = {"prompt": words(23, 200), "cache_salt": "cleared here"}
    server.send("/cache/pin", body, "blue")
    assert server.send("/cache/overview", key="blue")[1].count("cleared here") == 2
    status, answer = server.send("/cache/clear", {"cache_salt": "cleared here"}, "blue")
    assert (status, answer) == (200, {"removed_tokens": 200, "unattributed": 0})
    assert "cleared here" not in server.send("/cache/overview", key="blue")[1]
    assert server.send("/cache/lookup", body, "blue")[1]["cached_tokens"] == 0


def test_a_client_that_leaves_stops_its_replica(server):
    stream = chat(server.client("red"), [user("Leaving")], max_tokens=8000, stream=True)
    next(stream)
    stream.close()
    until(lambda: server.metric("requests_in_flight", "all") == 0)
    server.settled("cache_engine_tokens", "all")
    assert " to 8,0" not in server.send("/cache/picture", key="red")[1]


def test_the_local_ray_keeps_to_loopback(server, psutil):
    parent, ends = psutil.Process(server.process.pid), []
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            ends += (end for c in process.net_connections("inet") for end in (c.laddr, c.raddr))
    addresses = {end.ip.removeprefix("::ffff:") for end in ends if end}
    assert {ipaddress.ip_address(each).is_loopback for each in addresses} == {True}, addresses


def replica_processes(server, psutil):
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ServeReplica" in " ".join(process.cmdline()):
                yield process


@pytest.mark.sweep
def test_when_a_replica_dies_its_stream_says_so_and_its_chats_are_restored(server, psutil):
    client, pinned = server.client("red"), {"prompt": words(22, 100)}
    chats = [[user(words(seed, 500))] for seed in range(30, 36)]
    for messages in chats:
        chat(client, messages)
    server.send("/cache/pin", pinned, "red")
    server.settled("cache_disk_bytes", "all")
    victim, names = next(replica_processes(server, psutil)), set(by_replica(server, "entries"))
    streams = [chat(client, [user(f"{n}")], max_tokens=8000, stream=True) for n in range(4)]
    victim.kill()

    def error_of(stream):
        try:
            with stream:
                return next((None for n, _ in enumerate(stream) if n == 3000), None)
        except openai.APIError as error:
            return error.code

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(error_of, streams)) == {None, "replica_died"}
    assert all(cached(chat(client, messages)) > 500 for messages in chats)
    until(lambda: len(now := set(by_replica(server, "entries"))) == 2 and now != names, 2 * WAIT)
    until(lambda: server.send("/cache/picture", key="red")[1].count(", pinned") == 2)


@pytest.mark.sweep
def test_with_every_replica_dead_a_request_waits_and_a_forget_is_refused(server, psutil):
    victims = list(replica_processes(server, psutil))
    for victim in victims:
        victim.kill()
    psutil.wait_procs(victims, WAIT)
    status, reply = server.send("/cache/forget", {"prompt": "a"}, "red")
    assert (status, reply["error"]["code"]) == (503, "replica_died")
    assert chat(server.client("red"), [user("Anyone?")]).usage.completion_tokens == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own, as it is imported
def test_the_router_reads_what_replicas_report(psutil):
    from llamaprefix.serve.ray.router import PrefixRouter

    route = route_of("", np.array(text(1, 500), np.int32))
    held = {"a": b"", "b": array("Q", route.prints).tobytes(), "c": b""}
    router = PrefixRouter.__new__(PrefixRouter)
    router._rule, router._serials = Router(), {}
    router._read_reports(
        {name: SimpleNamespace(routing_stats={"serial": 1, "held": h}) for name, h in held.items()}
    )
    assert router._rule.rank(route, held)[0] == "b"
