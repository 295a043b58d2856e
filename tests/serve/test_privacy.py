"""Deleting, not storing, rotating a key and sharing a prompt, over HTTP."""

import json

import pytest

from llamaprefix import PrefixCache
from llamaprefix.model.options import Options
from llamaprefix.serve.tenants import digest_of
from llamaprefix.testing import scripted_model, tiny_model
from tests.cli.test_store_commands import run
from tests.serve.process import serving
from tests.serve.scripted import TOOLS, routes
from tests.support import is_on_disk, system, text, user, words

RULES = words(0, 400)


def cached(server, key=None, seed=1, **body):
    body = {"messages": [system(RULES), user(words(seed, 100))], "max_tokens": 1} | body
    status, reply = server.send("/v1/chat/completions", body, key)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_key_clears_one_salt_or_all_and_only_its_own(tmp_path):
    with serving("--api-key", "red", "--api-key", "blue", "--directory", tmp_path) as server:
        users = {1: ("red", "ann"), 2: ("red", "bob"), 3: ("blue", "ann")}
        for seed, (key, salt) in users.items():
            cached(server, key, seed, cache_salt=salt)
        status, reply = server.send("/cache/clear", {"cache_salt": "ann"}, "red")
        assert status == 200 and reply["removed_tokens"] > 500
        assert [is_on_disk(tmp_path, text(seed, 100)) for seed in users] == [False, True, True]
        assert server.send("/cache/clear", {"all_salts": True}, "red")[1]["unattributed"] == 0
        assert [is_on_disk(tmp_path, text(seed, 100)) for seed in users] == [False, False, True]
        assert server.send("/cache/picture", key="red")[1].startswith("Conversations: 0.")
        assert cached(server, "blue", 3, cache_salt="ann") > 500
        assert server.send("/cache/clear", {})[0] == 401


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user(RULES)], "max_tokens": 1}),
        ("/v1/completions", {"prompt": RULES, "max_tokens": 1}),
        ("/v1/responses", {"input": RULES, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [user(RULES)], "max_tokens": 1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_is_marked_as_not_stored_or_not_reused(tmp_path, path, body):
    with routes(tiny_model(), {"directory": tmp_path, "draft": True}) as server:
        cache = PrefixCache(server.model, Options(), None)

        def reused(**marks):
            before = cache.stats().cached_tokens
            server.post(path, **body, **marks)
            return cache.stats().cached_tokens - before

        reused(cache_prompt=False), reused(cache_store=False)
        assert cache.flush() and not is_on_disk(tmp_path, list(RULES.encode()))
        assert (cache.stats().entries, cache.stats().memory_bytes) == (0, 0)
        assert reused() == reused(cache_prompt=False) == reused(cache_reuse=False) == 0
        assert reused(cache_store=False) >= 399


def test_without_keys_no_request_clears_everybody():
    with routes(tiny_model()) as server:
        assert "API key" in server.post("/cache/clear", 400, all_salts=True)["error"]["message"]


def test_a_rotated_key_keeps_its_data(tmp_path):
    with serving("--api-key", "old", "--directory", tmp_path) as server:
        cached(server, "old")
    with serving("--tenant", f"{digest_of('old')}=new==", "--directory", tmp_path) as server:
        assert server.send("/v1/models", key="old")[0] == 401
        assert cached(server, "new==") > 500
        server.send("/cache/clear", {"all_salts": True}, "new==")
        assert not is_on_disk(tmp_path, text(1, 100))


@pytest.mark.parametrize("tenant", ["key", "a/b=key", "a=", "a=k y", "b=taken"])
def test_a_bad_tenant_is_named_without_its_key(tenant):
    code, output = run("serve", tiny_model(), "--tenant", "a=taken", "--tenant", tenant)
    assert code == 1 and "can't serve" in output and "taken" not in output


def test_every_key_reuses_a_shared_prompt_and_none_can_drop_it(tmp_path):
    (tmp_path / "rules.txt").write_text(RULES)
    keys = ("--api-key", "red", "--api-key", "blue")
    with serving(*keys, "--shared-prompt", tmp_path / "rules.txt") as server:
        assert 400 < cached(server, "red") < 450
        for route in ("unpin", "forget", "clear"):
            assert server.send(f"/cache/{route}", {"messages": [system(RULES)]}, "red")[0] == 200
        server.send("/cache/pin", {"messages": [user(RULES)], "shared": True}, "red")
        assert 400 < cached(server, "blue") < 450 and 400 < cached(server, "red") < 450
        assert cached(server, "blue", messages=[user(RULES)]) == 0


@pytest.mark.parametrize("keys", [(), ("--api-key", "red"), ("--tenant", "acme=red")], ids=str)
def test_warm_and_serve_agree_on_their_defaults(tmp_path, keys):
    model, chats = scripted_model("Yes."), tmp_path / "chats.json"
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": False}}]
    chats.write_text(json.dumps({"messages": [system(RULES)], "tools": tools}))
    assert run("warm", model, chats, "--directory", tmp_path, *keys)[0] == 0
    with serving("--directory", tmp_path, *keys, model=model) as server:
        assert cached(server, "red", tools=tools) > 550
        assert ", --flash-attn" in server.log


def test_a_shared_prompt_can_be_warmed(tmp_path, load):
    (rules := tmp_path / "rules.txt").write_text(RULES)
    assert run("warm", tiny_model(), rules, "--system", "--shared", "--directory", tmp_path)[0] == 0
    llm = load(cache={"directory": tmp_path})
    before = llm._prefix_frames.backend.manager.engine.decoded
    llm.prefix_cache.pin([system(RULES)], shared=True)
    assert llm._prefix_frames.backend.manager.engine.decoded == before
