"""Two replicas on a real local Ray."""

import ipaddress
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from llamaprefix.testing import tiny_model
from tests.serve.process import serving
from tests.support import EOS, WAIT, optional, stock, system, until, user, words

pytestmark = pytest.mark.xdist_group("ray")
RULES = system(words(0, 400))
NO_END = {"logit_bias": {str(EOS): -100}}


@pytest.fixture(scope="module")
def psutil():
    optional("ray")
    return optional("psutil")  # Ray brings it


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


def test_a_client_that_leaves_stops_its_replica(server):
    stream = chat(server.client("red"), [user("Leaving")], max_tokens=8000, stream=True)
    next(stream)
    stream.close()
    held = [None]
    until(
        lambda: (
            held.append(sum(by_replica(server, "engine_tokens").values())) or held[-1] == held[-2]
        )
    )
    _, picture = server.send("/cache/picture", key="red")
    assert " to 8,0" not in picture and server.metric("requests_in_flight", "all") == 0


def test_the_local_ray_keeps_to_loopback(server, psutil):
    parent = psutil.Process(server.process.pid)
    for process in (parent, *parent.children(recursive=True)):
        assert not any(part.endswith("dashboard.py") for part in process.cmdline())
        for connection in process.net_connections("inet"):
            for end in filter(None, (connection.laddr, connection.raddr)):
                address = ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process.cmdline()[:2], connection)


def test_when_a_replica_dies_its_stream_says_so_and_its_chats_are_restored(server, psutil):
    client, pinned = server.client("red"), {"prompt": words(22, 100)}
    chats = [[user(words(seed, 500))] for seed in range(30, 36)]
    for messages in chats:
        chat(client, messages)
    server.send("/cache/pin", pinned, "red")
    streams = [chat(client, [user(f"{n}")], max_tokens=8000, stream=True) for n in range(4)]
    family = psutil.Process(server.process.pid).children(recursive=True)
    victim = next(p for p in family if "ServeReplica" in " ".join(p.cmdline()))
    names = set(by_replica(server, "entries"))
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


BUILT = """
import socket, sys, openai, yaml
from ray import serve
from llamaprefix.serve.ray import build_app, cluster

arguments = yaml.safe_load(sys.stdin)["applications"][0]["args"]
arguments |= {"model": sys.argv[1], "gpus_per_replica": 0, "replicas": 1, "cache": {}}
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with cluster.local_or_joined(None, 16):
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_app(arguments))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="red")
    for _ in range(2):
        *_, last = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "a" * 100}], max_tokens=2,
            stream=True, stream_options={"include_usage": True},
        )
    print("cached", last.usage.prompt_tokens_details.cached_tokens)
    try:
        client.with_options(api_key="blue").models.list()
    except openai.AuthenticationError:
        print("refused")
"""


def test_the_builder_deploys_the_example_config_behind_ray_s_own_proxy(psutil, request):
    result = subprocess.run(
        [sys.executable, "-c", BUILT, tiny_model()],
        input=(request.config.rootpath / "examples" / "replicas.yaml").read_text(),
        env=os.environ | {"LLAMAPREFIX_API_KEYS": "red"},
        capture_output=True,
        text=True,
        timeout=4 * WAIT,
    )
    assert "cached 118\n" in result.stdout and "refused\n" in result.stdout, result.stderr
