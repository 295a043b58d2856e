"""All that stock `Llama` offers keeps working, and gives what stock gives."""

import copy
import inspect
import pickle

import huggingface_hub
import llama_cpp
import numpy as np
import pytest
from llama_cpp import LlamaGrammar, StoppingCriteriaList

from llamaprefix import CacheConfig, ConfigError, Llama
from llamaprefix.testing import KINDS, tiny_lora, tiny_model
from tests.support import (
    EOS,
    QUIET,
    Meter,
    Recorder,
    Stock,
    ask,
    cold,
    stock,
    text,
    user,
    words,
    wrapped,
)

A, B = words(1, 60), words(2, 60)
DIGITS = LlamaGrammar.from_string("root ::= [0-9]{12}")
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}]
SAMPLING = [
    {"temperature": 1},
    {"temperature": 0, "repeat_penalty": 1.5, "frequency_penalty": 0.5},
    {"mirostat_mode": 1, "seed": 3},
    {"mirostat_mode": 2, "seed": 3},
    {"grammar": DIGITS, "seed": 4},
    {"logit_bias": {65: 4.0}, "top_k": 5, "seed": 5},
]


def said(reply):
    return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLING, ids=lambda sampling: "-".join(sampling))
def test_sampling_gives_stocks_texts(load, kind, sampling):
    ours, theirs = load(kind, seed=7), stock(kind, seed=7)
    for prompt in (A, B, A, B):
        theirs.reset()
        assert said(ours(prompt, **sampling)) == said(theirs(prompt, **sampling))


def test_unseeded_requests_share_one_chain_of_seeds_across_with_cache(load):
    ours, theirs = load(seed=7), stock(seed=7)
    texts = [said(ours.with_cache(namespace="a")(A, temperature=1)) for _ in range(3)]
    assert texts == [said(theirs(A, temperature=1)) for _ in range(3)]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["eos", "stop", "max_tokens", "criteria"])
def test_however_a_reply_ends_only_decoded_tokens_are_cached(load, kind, ending):
    llm = load(kind)
    full = stock(kind)(A, temperature=0, max_tokens=8, logit_bias={EOS: -99})["choices"][0]["text"]

    def end_at_five(tokens, logits):
        logits[EOS] = 99 if len(tokens) == 65 and ending == "eos" else -99
        return logits

    arguments = {
        "stop": {"stop": [full[:6][-3:]]},
        "max_tokens": {"max_tokens": 6},
        "criteria": {"stopping_criteria": StoppingCriteriaList([lambda ids, _: len(ids) >= 65])},
    }.get(ending, {})
    with Meter() as meter:
        llm(A, temperature=0, logits_processor=[end_at_five], **arguments)
    assert len(llm.prefix_cache.cells()) == meter.decoded <= 65
    assert ask(llm, A + full).cached == meter.decoded
    ask(llm, B)


def test_a_stream_gives_stocks_chunks(load):
    def chunks(llm):
        stream = llm.create_chat_completion([user(A)], stream=True, seed=1, max_tokens=9)
        assert inspect.isgenerator(stream)
        return [chunk["choices"] for chunk in stream]

    ours = load()
    assert chunks(ours) == chunks(ours) == chunks(stock())


@pytest.mark.parametrize("chat_format", [None, "chatml-function-calling"])
@pytest.mark.parametrize("choice", ["auto", {"type": "function", "function": {"name": "f"}}])
def test_tool_calls_are_stocks_and_report_cached_tokens(load, chat_format, choice):
    def call(llm):
        bias = {ord("f"): 30, ord("}"): 20, ord("<"): 40, EOS: 35}
        return llm.create_chat_completion(
            [user(A)],
            tools=TOOLS,
            tool_choice=choice,
            temperature=0,
            max_tokens=40,
            logit_bias=bias,
        )

    def shape(reply):
        message = reply["choices"][0]["message"]
        return message["content"], [call["function"] for call in message.get("tool_calls", [])]

    ours = load(chat_format=chat_format, n_ctx=2048)
    first, second = call(ours), call(ours)
    assert shape(first) == shape(second) == shape(call(stock(chat_format=chat_format, n_ctx=2048)))
    usage = second["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_the_openai_reply_has_cached_tokens(load):
    llm = load()
    llm.create_chat_completion_openai_v1([user(A)], max_tokens=2)
    usage = llm.create_chat_completion_openai_v1([user(A)], max_tokens=2).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("echo", [False, True])
def test_logprobs_equal_cold_after_another_prompt(load, kind, echo):
    def logprobs(llm):
        reply = llm(A, echo=echo, logprobs=1, temperature=0, max_tokens=5)
        return reply["choices"][0]["logprobs"]["token_logprobs"][echo:]

    # Without a BOS, stock's echo is off by one.
    settings = {"logits_all": True, "kv_overrides": {"tokenizer.ggml.add_bos_token": True}}
    llm, expected = load(kind, **settings), logprobs(stock(kind, **settings))
    for prompt in (A, B):
        llm(prompt)
    with Meter() as meter:
        np.testing.assert_allclose(logprobs(llm), expected, atol=0.01)
    is_cut_anywhere = kind in ("dense", "swa")  # then the BOS is reused
    assert meter.decoded == (61 - is_cut_anywhere if echo else 1) + 4


def test_echoed_logprobs_of_a_shared_context_are_computed_once(load):
    llm = load(logits_all=True)
    llm(A + " yes", echo=True, logprobs=1, max_tokens=1)
    with Meter() as meter:
        llm(A + " no", echo=True, logprobs=1, max_tokens=1)
    assert meter.decoded == 2
    np.testing.assert_allclose(llm.scores[:63], cold(llm, (A + " no").encode()), atol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_has_every_row_even_after_a_hit(load, kind):
    llm = load(kind, logits_all=True)
    for prompt in (A, B, A):
        llm(prompt, max_tokens=3)
    expected = cold(llm, llm.eval_tokens)
    np.testing.assert_allclose(llm.scores[: llm.n_tokens], expected, atol=0.01)
    np.testing.assert_allclose(llm.eval_logits, expected, atol=0.01)


def test_requests_in_turn_share_one_scores_array(load):
    llm = load(logits_all=True)
    array = llm.scores
    for prompt in (A, B):
        llm.create_chat_completion([user(prompt)], max_tokens=2)
    assert llm.scores is array


def test_stopping_criteria_see_the_logits_that_were_sampled_from(load):
    llm, seen, recorder = load(), {}, Recorder()

    def criterion(ids, logits):
        seen.setdefault(len(ids) - 1, logits.copy())
        return len(seen) == 3

    list(llm.generate(text(1, 20), stopping_criteria=criterion, **recorder.arguments))
    np.testing.assert_equal(seen, recorder.rows)


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_model_changes_no_answer_even_past_one_batch(load, kind):
    prompt, arguments = (
        "abcabd" * 20,
        {"temperature": 0, "max_tokens": 60, "logit_bias": {EOS: -99}},
    )
    expected = said(stock(kind)(prompt, **arguments))
    whole, batches = (prompt + expected[0]).encode(), []

    def three_right_and_one_wrong(tokens):
        return np.array([*whole[len(tokens) : len(tokens) + 3], 7], np.intc)

    llm = load(kind, draft_model=three_right_and_one_wrong, n_batch=32)
    llm(prompt, **arguments)
    with wrapped("llama_decode", lambda real, c, b: batches.append(b.n_tokens) or real(c, b)):
        assert said(llm(prompt, **arguments)) == expected
    llm.prefix_cache.check()
    if kind in ("dense", "swa"):
        assert batches[:15] == [1] + [5] * 14 and len(batches) == 16
    else:  # these can't take a rejected token back
        assert batches == [1] * 60
    assert llm.prefix_cache.stats().entries <= 2  # rejected drafts are not kept


def test_an_adapter_is_applied_and_cached(load):
    llm = load(lora_path=str(tiny_lora()), lora_scale=0.5)
    assert [ask(llm, prompt).decoded for prompt in (A, B, A)] == [60, 60, 1]
    assert np.abs(cold(llm, A.encode()) - cold(load(), A.encode())).max() > 0.09


@pytest.mark.parametrize("kind", KINDS)
def test_the_low_level_loop_behaves_as_stock(load, kind):
    def story(llm):
        llm.eval(text(1, 50))
        log = []
        for _ in range(5):
            log.append(llm.sample(temp=0))
            llm.eval(log[-1:])
        tokens = llm.generate([10, 11], temp=0, reset=False)
        log += [next(tokens), next(tokens), llm.n_tokens]
        llm.eval([67])  # beside the open generator
        log += [llm.sample(temp=0), list(llm.eval_tokens)]
        llm.reset()
        llm.eval(text(1, 30))
        return [*log, llm.sample(temp=0), llm.n_tokens]

    assert story(load(kind)) == story(stock(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_setting_n_tokens_back_rewinds(load, kind):
    llm, recorder = load(kind), Recorder()
    llm.eval(text(1, 200))
    llm.n_tokens = 20
    llm.sample(**recorder.arguments)
    llm.eval([65, 66])
    llm.sample(**recorder.arguments)
    assert sorted(recorder.rows) == [19, 21]
    recorder.assert_cold(llm)


def test_a_generator_takes_tokens_that_are_sent_to_it(load):
    def story(llm):
        tokens = llm.generate(text(1, 50), temp=0)
        return [next(tokens), tokens.send([65, 66]), next(tokens), llm.eval_tokens]

    assert story(load(logits_all=True)) == story(stock(logits_all=True))


def test_the_instance_shows_its_latest_request(load):
    ours, theirs = load(), stock()
    for llm in (ours, theirs):
        llm(A, temperature=0)
        llm(B, temperature=0)
    assert (ours.n_tokens, ours.eval_tokens) == (theirs.n_tokens, theirs.eval_tokens)


def test_a_subclass_keeps_its_overrides_and_its_attributes():
    class Counting(Llama):
        evals = 0

        def eval(self, tokens):
            self.evals += 1
            super().eval(tokens)

    llm = Counting(tiny_model(), **QUIET)
    llm(A, max_tokens=3, **Recorder().arguments)
    assert llm.evals == 3


@pytest.mark.parametrize("config", [CacheConfig(ram="1MiB", pool_tokens=2048), False])
@pytest.mark.parametrize("clone", [copy.copy, lambda llm: pickle.loads(pickle.dumps(llm))])
def test_pickling_keeps_the_config(load, config, clone):
    other = clone(load(cache=config))
    assert (other.prefix_cache.config if other.prefix_cache else False) == config
    assert other.n_ctx() == 1024
    assert said(other(A, temperature=0)) == said(stock()(A, temperature=0))


def test_from_pretrained_passes_the_config_on(monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "ls", lambda *_, **__: ["a/b/m.gguf"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **_: str(tiny_model()))
    llm = Llama.from_pretrained("a/b", "*.gguf", prefix_cache={"ram": 5}, **QUIET)
    assert llm.prefix_cache.stats().memory_capacity == 5


def test_with_the_cache_off_it_is_stock(load):
    llm = load(cache=False)
    with Meter() as meter:
        replies = [llm.with_cache(on_report=print)(prompt, max_tokens=1) for prompt in (A, B, A)]
    assert meter.decoded == 180
    assert "prompt_tokens_details" not in replies[-1]["usage"]
    llm.set_cache(llama_cpp.LlamaRAMCache())
    assert llm.cache is not None
    with pytest.raises(ConfigError, match="runs as stock"):
        llm.with_cache(namespace="a")


@pytest.mark.heals
def test_a_model_without_causal_attention_runs_as_stock(load, caplog):
    assert load(attention_type=llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL).prefix_cache is None
    assert "runs as stock" in caplog.text


def test_a_vocabulary_loads_alone(load):
    assert load(vocab_only=True).tokenize(b"hi") == [104, 105]


def test_set_cache_warns_and_does_nothing(load):
    llm = load()
    with pytest.warns(UserWarning, match="set_cache does nothing"):
        llm.set_cache(llama_cpp.LlamaRAMCache())
        llm.cache = llama_cpp.LlamaRAMCache()
    assert llm.cache is None


def overrides():
    """Our own functions, and not the wrappers that borrow stock's signature."""
    for name, theirs in inspect.getmembers(Stock, inspect.isfunction):
        ours = getattr(Llama, name)
        if not name.startswith("_") and ours is not theirs:
            if ours.__closure__:
                ours = inspect.getclosurevars(ours).nonlocals.get("ours", ours)
            yield pytest.param(ours, theirs, id=name)


@pytest.mark.parametrize(("ours", "theirs"), list(overrides()))
def test_an_override_takes_stocks_arguments_with_stocks_defaults(ours, theirs):
    assert ours.__code__ is not theirs.__code__
    signature = inspect.signature(ours, follow_wrapped=False)
    expected = inspect.signature(theirs).parameters
    signature.bind(*expected)
    signature.bind(**dict.fromkeys(expected))
    named = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for parameter, stocks in zip(named, expected.values(), strict=False):
        assert (parameter.name, parameter.default) == (stocks.name, stocks.default)


def test_stock_keeps_no_state_that_we_do_not_know_of():
    llm = stock()
    before = dict(vars(llm))
    llm.create_chat_completion([user(A)], max_tokens=3)
    changed = {name for name, value in vars(llm).items() if before.get(name) is not value}
    assert changed == {"n_tokens", "_requires_eval", "_sampler", "_seed", "_mirostat_mu"}


@pytest.mark.parametrize("cache", [None, {"overflow": "trim"}])
def test_trial_renders_neither_edit_nor_use_up_the_messages(load, cache):
    def prompt_tokens(llm):
        messages = [user(A), {"role": "function", "name": "f", "content": "1"}]
        reply = llm.create_chat_completion(iter(messages), max_tokens=1)
        return reply["usage"]["prompt_tokens"], messages

    settings = {"chat_format": "functionary"}  # its handler renames functions in place
    assert prompt_tokens(load("hybrid", cache, **settings)) == prompt_tokens(
        stock("hybrid", **settings)
    )


def test_writing_to_scores_does_not_reach_a_later_prompt(load):
    llm = load(logits_all=True)
    llm.eval(text(1, 50))
    llm.scores[:50] /= 0.1
    llm.reset()
    llm.eval(text(1, 60))
    np.testing.assert_allclose(llm.scores[:60], cold(llm, text(1, 60)), atol=0.01)
