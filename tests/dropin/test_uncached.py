"""Models that the cache can't serve, or can serve only by whole sequences."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_cpp as api

import llamaprefix
from llamaprefix.engine import kinds, upstream
from llamaprefix.testing import tiny_model
from tests.serve.scripted import routes
from tests.support import EOS, Chat, Stock, ask, stock, text, user, words, wrapped

pytestmark = pytest.mark.heals  # falling back is logged

NOT_CAUSAL = {"kv_overrides": {"llama.attention.causal": False}}
PLAIN = {"max_tokens": 20, "temperature": 0, "logit_bias": {EOS: -100}}
SETTINGS = ("n_ctx", "n_seq_max", "kv_unified", "n_outputs_max", "n_rs_seq")


def streamed(llm, seed):
    return (chunk["choices"][0]["text"] for chunk in llm(text(seed, 60), stream=True, **PLAIN))


def test_attention_that_an_override_makes_non_causal_is_not_cached(load, caplog):
    assert load(**NOT_CAUSAL).prefix_cache is None
    assert "not causal" in caplog.text


def test_threads_on_an_uncached_model_take_turns(load):
    def whole(llm, seed):
        chat = llm.create_chat_completion([user(words(seed, 40))], **PLAIN)
        return (
            "".join(streamed(llm, seed)),
            llm(text(seed + 9, 30), **PLAIN)["choices"],
            chat["usage"],
        )

    llm, reference = load(**NOT_CAUSAL), stock(**NOT_CAUSAL)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(whole, [llm] * 9, range(9)))
    assert replies == [whole(reference, seed) for seed in range(9)]


def test_streams_on_an_uncached_model_can_be_read_in_turn_or_left(load):
    llm, reference = load(**NOT_CAUSAL), stock(**NOT_CAUSAL)
    next(streamed(llm, 3))
    pairs = list(zip(streamed(llm, 1), streamed(llm, 2), strict=True))
    assert pairs == list(zip(*(list(streamed(reference, seed)) for seed in (1, 2)), strict=True))


def test_an_uncached_model_has_stock_s_context_and_loads_stock_s_state(load):
    llm = load(cache={"pool_tokens": 4096, "draft": True}, **NOT_CAUSAL)
    reference = stock(**NOT_CAUSAL)
    for name in SETTINGS:
        assert getattr(llm.context_params, name) == getattr(reference.context_params, name)
    assert api.llama_n_seq_max(llm.ctx) == 1 and api.llama_n_ctx(llm.ctx) == 1024
    reference.eval(text(1, 30))
    llm.load_state(reference.save_state())
    for each in (llm, reference):
        each.eval(text(2, 5))
    assert llm.sample(temp=0) == reference.sample(temp=0)


def test_an_uncached_model_is_served_and_no_request_reuses_another_s():
    def chat(seed):
        return server.message([user(words(seed, 40))], **PLAIN | {"logit_bias": {}})["content"]

    def expected(seed):
        reply = stock(**NOT_CAUSAL).create_chat_completion(
            [user(words(seed, 40))], **PLAIN | {"logit_bias": {}}
        )
        return reply["choices"][0]["message"]["content"]

    with (
        routes(tiny_model(), n_ctx=1024, llama=NOT_CAUSAL) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        assert list(pool.map(chat, range(6))) == list(map(expected, range(6)))
        assert server.post("/v1/completions", prompt="Hi", cache_salt="a")["choices"]
        assert "uncached" in server.post("/cache/lookup", 409, prompt="Hi")["error"]["message"]
        assert (
            server.http.get("/metrics").is_success and server.http.get("/cache/picture").is_success
        )


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid"])
def test_a_memory_that_can_t_be_cut_is_cached_by_whole_sequences(load, kind, monkeypatch, tmp_path):
    monkeypatch.setattr(kinds, "WHOLE_SEQUENCES_ONLY", ("llama", "gemma3", "granitehybrid"))
    with wrapped("llama_memory_seq_cp", lambda *_: pytest.fail("it could abort")):
        llm = load(kind, {"directory": tmp_path, "draft": True})
        assert api.llama_n_seq_max(llm.ctx) == 1
        chats = [Chat(llm, seed, words(9, 100)) for seed in range(3)]
        for turn in range(3):
            for chat in chats:
                answer = chat.turn()
                assert not turn or answer.decoded == answer.new
        llm.prefix_cache.forget(chats[1].messages[:2])
        llm.close()
        chats[0].llm = load(kind, {"directory": tmp_path})
        assert chats[0].turn().report.disk_tokens > 200


def test_a_fork_that_goes_wrong_is_found_at_load(load, caplog):
    def copies_too_little(real, memory, source, target, start, stop):
        real(memory, source, target, 1, stop)

    with wrapped("llama_memory_seq_cp", copies_too_little):
        llm = load()
        assert "a fork gives other logits" in caplog.text
        for seed in (1, 2, 1):
            answer = ask(llm, text(seed, 50))
        assert answer.decoded == 1


def test_a_restore_that_goes_wrong_is_found_at_load(load, caplog):
    def zeroes_the_values(real, ctx, data, size, seq):
        np.ctypeslib.as_array(data, (size,))[-600:] = 0
        return real(ctx, data, size, seq)

    with wrapped("llama_state_seq_set_data", zeroes_the_values):
        assert load().prefix_cache is None
    assert "runs as stock: a restore gives other logits" in caplog.text


@pytest.mark.parametrize("has_kernel", [True, False])
def test_whether_idle_cells_are_free_is_found_out(load, monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    llm = load(flash_attn=True)
    ask(llm, text(1, 100))
    ask(llm, text(2, 100))
    is_free = has_kernel and llama_cpp.__version__ != "0.3.36"
    assert (llm.prefix_cache.stats().engine_tokens > 200) == is_free


def test_an_untested_release_warns_once_and_finds_no_state_of_another(
    load, monkeypatch, caplog, tmp_path
):
    with contextlib.closing(load(cache={"directory": tmp_path})) as llm:
        ask(llm, text(1, 100))
    monkeypatch.setattr(llama_cpp, "__version__", "0.3.99")
    upstream.missing_names.cache_clear()
    for _ in range(2):
        assert (
            load(cache={"directory": tmp_path}).prefix_cache.lookup(text(1, 100)).cached_tokens == 0
        )
    assert caplog.text.count("0.3.99 has not been tested") == 1


def test_a_release_that_lacks_a_private_name_runs_as_stock(load, monkeypatch, caplog):
    monkeypatch.setattr(upstream, "PRIVATE_NAMES", {"_renamed"})
    upstream.missing_names.cache_clear()
    try:
        assert load().prefix_cache is None and "has no _renamed" in caplog.text
    finally:
        upstream.missing_names.cache_clear()


def test_every_private_name_of_upstream_s_is_in_one_module():
    stocks = {name for name in (*vars(Stock), *vars(stock())) if re.match("_[a-z]", name)}
    for path in Path(llamaprefix.__file__).parent.rglob("*.py"):
        source = path.read_text()
        assert path.name == "upstream.py" or not re.search(r"llama_cpp\._[a-z]|\._lib\b", source)
        used = set(re.findall(r"\b(?:llm|llama|StockLlama)\.(_\w+)", source)) & stocks
        assert used <= upstream.PRIVATE_NAMES, path


def test_a_decode_is_timed_only_once_it_has_finished(load):
    llm, calls = load(n_batch=32), []

    def noted(name):
        return wrapped(name, lambda real, *args: calls.append(name) or real(*args))

    with noted("llama_decode"), noted("llama_synchronize"):
        llm.prefix_cache.warm(text(1, 96))
    assert calls == ["llama_decode", "llama_synchronize"] * 3
