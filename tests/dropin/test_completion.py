"""A completion's text, whichever way it is generated: in the loop, with a hook, or by upstream."""

import cProfile
import pstats
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_cpp import LlamaGrammar

from llamaprefix import Llama, PromptError, SamplingError
from llamaprefix.scheduler.reply import Reply
from llamaprefix.testing import KINDS, assert_equals_cold, tiny_model
from tests.support import (
    EOS,
    HAS_OLD_FLASH,
    QUIET,
    WAIT,
    Meter,
    cold,
    stock,
    text,
    until,
    user,
    words,
    wrapped,
)

NO_END = {"logit_bias": {EOS: -99}}
HOOK = {"logits_processor": [lambda tokens, logits: logits]}
LEAD_BYTES = {"logit_bias": {0xE8: 200}, "temperature": 0}  # each starts a character of three
ways = pytest.mark.parametrize("way", [{}, HOOK], ids=["in the loop", "with a hook"])


def choices(stream):
    return [chunk["choices"] for chunk in stream]


def joined(stream):
    return "".join(chunk["choices"][0]["text"] for chunk in stream)


def in_a_worker(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(WAIT)


@ways
@pytest.mark.parametrize("run", [lambda work: work(), in_a_worker], ids=["main", "worker"])
def test_any_arguments_give_stocks_reply_and_stocks_chunks(load, way, run):
    ours, theirs, rng, reasons = load(seed=1), stock(seed=1), random.Random(0), set()
    for seed in range(40):
        arguments = {"seed": seed, "temperature": 1, "max_tokens": rng.choice([1, 7, 30])}
        arguments |= rng.choice([{}, {"echo": True}, {"suffix": "end"}, {"repeat_penalty": 1.3}])
        prompt = words(seed, 20)
        whole = theirs(prompt, **arguments | {"echo": False})["choices"][0]["text"]
        start = rng.randrange(len(whole) + 1)
        arguments["stop"] = [whole[start : start + 3] + rng.choice(["", "\n"]) or "\n"]
        expected, got = theirs(prompt, **arguments), run(lambda: ours(prompt, **arguments, **way))  # noqa: B023
        del got["usage"]["prompt_tokens_details"]
        assert (got["choices"], got["usage"]) == (expected["choices"], expected["usage"])
        assert got.keys() == expected.keys() and ours.eval_tokens == theirs.eval_tokens
        chunks = run(lambda: choices(ours(prompt, stream=True, **arguments, **way)))  # noqa: B023
        assert chunks == choices(theirs(prompt, stream=True, **arguments))
        reasons.add(got["choices"][0]["finish_reason"])
    assert reasons == {"stop", "length"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.skipif(HAS_OLD_FLASH, reason="its noise across batch shapes flips near ties")
def test_both_kinds_of_request_share_batches_and_give_stocks_text(load, kind):
    llm, widths = load(kind, {"parallel": 4, "pool_tokens": 2048}, flash_attn=True), []
    loop, arguments = llm._prefix_loaded.backend.loop, {"max_tokens": 40, "seed": 2, **NO_END}

    def note(real, ctx, batch):
        widths.append(batch.n_tokens)
        return real(ctx, batch)

    with assert_equals_cold(llm), wrapped("llama_decode", note), ThreadPoolExecutor(4) as pool:
        with loop.manager.lock.mutex:
            futures = [
                pool.submit(llm, text(n, 9), **arguments, **[{}, HOOK][n % 2]) for n in range(4)
            ]
            until(lambda: len(loop.inbox) == 4)
        replies = [future.result(WAIT)["choices"] for future in futures]
    assert 4 in widths
    assert replies == [
        stock(kind, flash_attn=True)(text(n, 9), **arguments)["choices"] for n in range(4)
    ]


def test_a_plain_request_is_sampled_in_the_loop_and_its_callbacks_run_in_its_own_thread(load):
    llm, threads = load(n_batch=16), {}

    def note(name):
        return lambda *_: threads.setdefault(name, set()).add(threading.current_thread().name)

    watched = llm.with_cache(on_report=note("report"), on_progress=note("progress"))
    with (
        wrapped("llama_sampler_accept", lambda real, *args: note("sample")() or real(*args)),
        ThreadPoolExecutor(1, "caller") as pool,
    ):
        pool.submit(watched.create_chat_completion, [user(words(1, 50))], **NO_END, max_tokens=5)
    own = {"caller_0"}
    assert threads == {"sample": {"llamaprefix-loop"}, "report": own, "progress": own}


def test_a_stream_that_is_alone_decodes_only_what_is_read(load):
    llm = load()
    with Meter() as meter:
        stream = llm(text(1, 20), max_tokens=50, stream=True, **NO_END)
        for _ in range(3):
            in_a_worker(lambda: next(stream))
        until(lambda: not llm._prefix_loaded.backend.loop.scheduler)
    assert meter.decoded == llm.n_tokens == 22


@pytest.mark.parametrize("name", ["generate", "eval", "sample", "detokenize"])
@pytest.mark.parametrize("on_the_instance", [False, True])
def test_an_override_is_still_called(name, on_the_instance):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(name)
        return getattr(Llama, name)(self, *args, **kwargs)

    llm = type("Sub", (Llama,), {} if on_the_instance else {name: override})(tiny_model(), **QUIET)
    if on_the_instance:
        setattr(llm, name, override.__get__(llm))
    assert llm("Hi", seed=1)["choices"] == stock()("Hi", seed=1)["choices"]
    assert calls


def test_a_bias_and_a_processor_both_apply(load):
    def no_a(tokens, logits):
        logits[ord("A")] = -1000
        return logits

    bias = {ord("A"): 100, ord("B"): 50}
    reply = load()("Hi", max_tokens=3, logit_bias=bias, logits_processor=[no_a])
    assert reply["choices"][0]["text"] == "BBB"


def test_a_request_whose_sampler_fails_harms_no_other(load):
    llm, grammar = load(), LlamaGrammar.from_string('root ::= "ab"')
    with pytest.raises(SamplingError, match="no token is left"):
        in_a_worker(lambda: llm("Hi", grammar=grammar, logit_bias={ord("b"): float("-inf")}))
    assert llm("Hi", grammar=grammar)["choices"][0]["text"] == "ab"


@pytest.mark.parametrize("way", [{}, HOOK, {"logprobs": 1}], ids=["loop", "hook", "logprobs"])
def test_max_tokens_holds_when_every_token_ends_inside_a_character(load, way):
    llm = load(n_ctx=256, logits_all="logprobs" in way)
    reply = llm("Hi", max_tokens=2, **LEAD_BYTES, **way)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        2,
        "length",
    )
    full = llm(text(1, 250), max_tokens=None, **LEAD_BYTES, **way)
    assert (full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]) == (256, "length")


@ways
def test_a_context_that_fills_inside_a_character_keeps_the_reply(load, way):
    grammar = LlamaGrammar.from_string('root ::= "Ride车。More"')
    choice = load(n_ctx=256)(text(1, 250), max_tokens=None, grammar=grammar, **way)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("Ride", "length")


@ways
def test_a_stream_of_split_characters_joins_to_the_whole_reply(load, way):
    llm, grammar = load(), LlamaGrammar.from_string('root ::= "Ride车。More"')
    arguments = {"grammar": grammar, "stop": "。", "max_tokens": 30, **way}
    assert llm("Hi", **arguments)["choices"][0]["text"] == "Ride车"
    assert joined(llm("Hi", stream=True, **arguments)) == "Ride车"


def test_a_reply_is_its_bytes_up_to_the_first_stop_however_they_are_split():
    rng, alphabet = random.Random(0), ["a", "b", "车", "。", "🚲"]
    for _ in range(2000):
        data = b"".join(rng.choices([*map(str.encode, alphabet), b"\xff"], k=12))
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(15)))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        stops = ["".join(rng.choices(alphabet, k=rng.randrange(1, 4))).encode() for _ in range(2)]
        reply, chunks = Reply(pieces.__getitem__, stops, len(pieces)), []
        while reply.finish_reason is None:
            chunks += reply.add(reply.n_tokens)
        said = b"".join(pieces[: reply.n_tokens])
        assert not any(stop in b"".join(pieces[: reply.n_tokens - 1]) for stop in stops)
        ends = [said.index(stop) for stop in stops if stop in said]
        assert reply.finish_reason == ("stop" if ends else "length")
        assert (
            "".join(chunks) == reply.text == said[: min(ends, default=None)].decode(errors="ignore")
        )


@ways
@pytest.mark.sweep
def test_a_late_token_is_no_more_work_than_an_early_one(load, way):
    """Work is counted as calls, and as the tokens that go through `detokenize`."""
    llm, counts, detokenized = load("recurrent", n_ctx=16384), [], []
    real = llm.tokenizer_.detokenize
    llm.tokenizer_.detokenize = lambda ids, *a, **k: detokenized.extend(ids) or real(ids, *a, **k)
    stream = llm("Hi", max_tokens=16000, stream=True, stop=["\n\n"], **NO_END, **way)
    for skipped in (500, 14000):
        for _ in range(skipped):
            next(stream)
        with cProfile.Profile() as profile:
            for _ in range(512):
                next(stream)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[1] < 1.05 * counts[0] and len(detokenized) <= 16000


def test_an_overlong_prompt_is_measured_with_its_suffix(load):
    with pytest.raises(PromptError, match=r"\(\d+\) exceed context window of 256"):
        load(cache={"pool_tokens": 1024}, n_ctx=256)("Hi", suffix=words(1, 300))


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
def test_an_echo_gives_each_token_its_own_logprob_on_a_model_without_a_bos(load, as_ids):
    llm, tokens = load(logits_all=True), text(0, 20)
    prompt = tokens if as_ids else bytes(tokens).decode()
    choice = llm(prompt, max_tokens=3, echo=True, logprobs=1, temperature=0)["choices"][0]
    whole = list(choice["text"].encode())
    assert whole[:20] == tokens and "".join(choice["logprobs"]["tokens"]) == choice["text"]
    expected = llm.logits_to_logprobs(cold(llm, whole))[range(22), whole[1:]]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert first is None and rest == pytest.approx(expected.tolist(), abs=0.02)
    assert (
        llm(prompt, max_tokens=3, echo=True, temperature=0)["choices"][0]["text"] == choice["text"]
    )
