"""Bad input raises an error that names the cause, and leaves the cache whole."""

import numpy as np
import pytest
from llama_cpp import LlamaGrammar

from llamaprefix import (
    ClosedError,
    ConfigError,
    Llama,
    LlamaPrefixError,
    PromptError,
    SamplingError,
)
from llamaprefix.testing import tiny_model
from llamaprefix.testing.architectures import ARCHITECTURES
from tests.support import QUIET, ask, text, user

TAKES_TOKENS = {
    "completion": lambda llm, ids: llm(ids),
    "eval": lambda llm, ids: llm.eval(ids),
    "generate": lambda llm, ids: next(llm.generate(ids)),
    "lookup": lambda llm, ids: llm.prefix_cache.lookup(ids),
    "warm": lambda llm, ids: llm.prefix_cache.warm(ids),
    "pin": lambda llm, ids: llm.prefix_cache.pin(ids),
    "forget": lambda llm, ids: llm.prefix_cache.forget(ids),
    "detokenize": lambda llm, ids: llm.tokenizer().decode(ids),
}


@pytest.fixture
def llm(load):
    llm = load(embedding=True)
    ask(llm, text(0, 100))
    yield llm
    assert ask(llm, text(0, 101)).decoded == 1


@pytest.mark.parametrize("call", TAKES_TOKENS)
@pytest.mark.parametrize("token", [-1, 260, 2**31, 2**32 + 65])
def test_a_token_out_of_range(llm, call, token):
    with pytest.raises(PromptError, match=f"token {token} at index 1 is out of range"):
        TAKES_TOKENS[call](llm, [65, token])


@pytest.mark.parametrize("call", sorted(TAKES_TOKENS.keys() - {"detokenize"}))
@pytest.mark.parametrize("ids", [[1.5], ["a"], [[1], [2, 3]], [None], [2**70]], ids=str)
def test_something_that_is_not_a_token(llm, call, ids):
    with pytest.raises(PromptError, match="list of integers"):
        TAKES_TOKENS[call](llm, ids)


@pytest.mark.parametrize("call", sorted(TAKES_TOKENS.keys() - {"eval", "detokenize"}))
def test_an_empty_prompt(llm, call):
    with pytest.raises(PromptError, match="empty"):
        TAKES_TOKENS[call](llm, [])


def test_an_empty_text(llm):
    for call in (llm, llm.embed):
        with pytest.raises(PromptError, match="empty"):
            call("")


@pytest.mark.parametrize("call", sorted(TAKES_TOKENS.keys() - {"forget", "detokenize"}))
def test_more_tokens_than_the_context_holds(llm, call):
    with pytest.raises(ValueError, match="exceed context window of 1024"):
        TAKES_TOKENS[call](llm, text(0, 1025))


def test_sampling_without_logits(llm):
    with pytest.raises(LlamaPrefixError, match="call eval first"):
        llm.sample()
    llm.eval(text(0, 10))
    with pytest.raises(LlamaPrefixError, match="logits_all"):
        llm.sample(idx=3)


def test_claiming_tokens_that_were_never_evaluated(llm):
    llm.n_tokens = 50
    with pytest.raises(LlamaPrefixError, match="n_tokens is 50"):
        llm.eval([65])


def test_a_grammar_that_does_not_parse(llm):
    with pytest.raises(SamplingError, match="grammar"):
        llm("hello", grammar=LlamaGrammar.from_string("root ::= (oops"))


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_a_grammar_that_is_left_no_token(llm, temperature, value):
    with pytest.raises(SamplingError, match="no token"):
        llm(
            "hello",
            grammar=LlamaGrammar.from_string('root ::= "a"'),
            logits_processor=[lambda _, logits: np.full_like(logits, value)],
            temperature=temperature,
        )


def test_a_logit_bias_for_a_token_out_of_range(llm):
    with pytest.raises(SamplingError, match="logit_bias has token 50256"):
        llm("hello", logit_bias={50256: -100})


def test_a_pool_that_would_switch_a_model_to_its_long_rope_factors(monkeypatch):
    def long_rope(out, rng, llama=ARCHITECTURES["llama"]):
        out.add_rope_scaling_orig_ctx_len(512)
        return llama(out, rng)

    monkeypatch.setitem(ARCHITECTURES, "llama", long_rope)
    path = tiny_model(
        chat_template="{# long rope #}"
    )  # a template of its own gives it its own file
    with pytest.raises(ConfigError, match="long-context RoPE"):
        Llama(path, n_ctx=512, prefix_cache={"pool_tokens": 1024}, **QUIET)
    assert Llama(path, n_ctx=768, prefix_cache={"pool_tokens": 1024}, **QUIET).n_ctx() == 768


def test_a_message_without_a_role(llm):
    with pytest.raises(PromptError, match="message 1"):
        llm.prefix_cache.warm([user("a"), {"content": "b"}])


@pytest.mark.parametrize(
    "option", [{"namespace": 7}, {"namespace": None}, {"store": "no"}, {"on_report": 1}]
)
def test_a_bad_option(llm, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        llm.with_cache(**option)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cache": {"rma": "1GiB"}}, "no field 'rma'"),
        ({"cache": "big"}, "prefix_cache must be"),
        ({"cache": {"pool_tokens": 100}}, "at least n_ctx"),
        ({"n_ctx": -1}, "n_ctx"),
        ({"n_batch": 0}, "n_batch"),
    ],
)
def test_a_bad_setting(load, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        load(**arguments)


def test_any_call_after_close(load):
    llm = load(embedding=True)
    llm.eval([65])
    tenant, state, pin = llm.with_cache(), llm.save_state(), llm.prefix_cache.pin("a")
    cache, stream = llm.prefix_cache, llm("hello", stream=True)
    llm.close()
    llm.close()
    pin.release()
    for call in [
        *(lambda call=call: call(llm, [65]) for call in TAKES_TOKENS.values()),
        *(getattr(llm, name) for name in ("sample", "reset", "save_state", "with_cache")),
        *(getattr(llm, name) for name in ("n_ctx", "n_vocab", "token_eos", "tokenizer")),
        *(getattr(cache, name) for name in ("stats", "cells", "check", "clear")),
        lambda: llm.load_state(state),
        lambda: llm.tokenize(b"a"),
        lambda: llm.embed("a"),
        lambda: llm.ctx,
        lambda: tenant.create_chat_completion([user("a")]),
        lambda: cache.lookup([user("a")]),
        lambda: next(stream),
    ]:
        with pytest.raises(ClosedError, match="closed"):
            call()
