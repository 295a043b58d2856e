"""A server is private with no setting: who may reach it, and whose namespace a request is in."""

import json
import sys

import pytest

from llamaprefix.replay.log import read_log
from llamaprefix.testing import tiny_model
from tests.cli.test_store_commands import run
from tests.serve.process import serving
from tests.serve.scripted import cached, routes
from tests.support import system, user, words

CHAT = [user(f"My PIN is 4711. {words(0, 100)}")]
NAMINGS = {
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name},
    "metadata": lambda name: {"metadata": {"user_id": name}},
}


def reused(server, path="/v1/chat/completions", **naming):
    before = server.model.stats().cached_tokens
    chat = {"input": CHAT, "max_output_tokens": 1} if "resp" in path else {"messages": CHAT}
    chat = {"prompt": CHAT[0]["content"]} if path == "/v1/completions" else chat
    server.post(path, max_tokens=1, **chat, **naming)
    return server.model.stats().cached_tokens - before


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid"])
def test_without_keys_it_refuses_to_listen_beyond_loopback(host):
    code, output = run("serve", tiny_model(), "--host", host, "--metrics-key", "operator")
    assert code == 1 and "--allow-keyless" in " ".join(output.split())


@pytest.mark.parametrize("option", [("--allow-keyless",), ("--api-key", "red")], ids=str)
def test_a_key_or_the_option_lets_it_go_on_to_listen(monkeypatch, option):
    def listen(host, port):
        raise OSError(f"it would listen on {host}")

    monkeypatch.setattr(sys.modules["llamaprefix.cli.serve"], "_listen", listen)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert "would listen on 0.0.0.0" in run("serve", tiny_model(), "--host", "0.0.0.0", *option)[1]


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
)
def test_each_end_user_has_a_namespace(naming, path):
    with routes(tiny_model()) as server:
        hits = [reused(server, path, **NAMINGS[naming](name)) for name in ("ann", "bob", "ann")]
        assert hits[:2] == [0, 0] and hits[2] > 100 and reused(server, path) == 0


@pytest.mark.parametrize("route", ["forget", "clear"])
def test_the_cache_routes_name_a_user_in_any_of_the_ways(route):
    with routes(tiny_model()) as server:
        reused(server, user="bob")
        for naming in NAMINGS.values():
            assert reused(server, user="ann") == 0
            assert server.post("/cache/lookup", messages=CHAT, **naming("ann"))["cached_tokens"]
            assert server.post(f"/cache/{route}", messages=CHAT, **naming("ann"))["removed_tokens"]
        assert reused(server, user="bob") > 100


def test_a_salt_comes_first_and_no_name_reaches_one():
    with routes(tiny_model()) as server:
        assert reused(server, cache_salt="team", user="ann") == 0
        assert reused(server, cache_salt="team", user="bob") > 100
        assert reused(server, user="team") == 0


@pytest.mark.parametrize(
    "name",
    [
        lambda who, session: json.dumps({"device_id": who, "session_id": session, "more": ""}),
        lambda who, session: f"user_{who}_account__session_{session}",
        lambda who, session: who * 1000,
        lambda who, session: ord(who),
    ],
    ids=["Claude Code", "in one word", "long", "a number"],
)
def test_one_person_stays_one_namespace(name):
    with routes(tiny_model()) as server:
        visits = [("a", "1"), ("a", "2"), ("b", "2")]
        hits = [reused(server, "/v1/messages", metadata={"user_id": name(*v)}) for v in visits]
        assert hits[0] == hits[2] == 0 and hits[1] > 100


def test_a_prompt_cache_key_names_no_one():
    with routes(tiny_model()) as server:
        assert [reused(server, prompt_cache_key=key) > 100 for key in "ab"] == [False, True]


def test_share_users_puts_them_in_one_namespace():
    with serving("--share-users") as server:
        body = {"messages": CHAT, "max_tokens": 1}
        replies = [server.send("/v1/chat/completions", body | {"user": n})[1] for n in "ab"]
        assert cached(replies[1]) > 100


def test_explain_puts_users_apart_as_the_server_does(tmp_path):
    lines = (json.dumps({"messages": CHAT, "user": name}) for name in ("ann", "bob", None))
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines))
    assert [each.namespace for each in read_log(log, transcripts=False)] == [
        "user:ann",
        "user:bob",
        "",
    ]


@pytest.mark.parametrize("is_common", [True, False], ids=["one prompt", "each their own"])
def test_the_log_says_once_when_a_shared_prompt_would_save_much(caplog, is_common):
    with routes(tiny_model()) as server:
        for number in range(12):
            rules = words(0 if is_common else number, 1000)
            server.chat([system(rules), user("Hi")], max_tokens=1, user=str(number))
    assert caplog.text.count("--shared-prompt") == is_common
    assert words(0, 20) not in caplog.text
