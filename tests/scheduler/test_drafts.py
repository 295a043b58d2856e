"""Drafts change how many steps a reply takes, and nothing else."""

import json

import numpy as np
import pytest
from llama_cpp import LlamaGrammar

from llamaprefix.chat.grammar.constraints import Mask, guided_vocabulary
from llamaprefix.core.ngrams import Guess, Guesser, History
from llamaprefix.scheduler.costs import BatchCosts
from llamaprefix.testing import assert_equals_cold
from tests.scheduler.test_scheduling import Stepper
from tests.support import (
    EOS,
    IS_VULKAN,
    MODELS,
    Fault,
    ask,
    batches,
    costing,
    stock,
    text,
    tolerance_for,
    words,
)

DRAFT = {"draft": True}
CAN_ROLL_BACK = ("dense", "swa", "qwen3", "lfm2", "qwen35")
LONG = {"max_tokens": 60, "logit_bias": {EOS: -99}}
GREEDY = {"temperature": 0, **LONG}


@pytest.fixture(autouse=True)
def _verifying_is_nearly_free(monkeypatch):
    costing(monkeypatch, further_token=0.01)


def said(reply):
    return reply["choices"][0]["text"]


def steps(llm, prompt, **arguments):
    with batches() as seen:
        reply = llm(prompt, **arguments)
    return said(reply), len(seen)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("temperature", [0, 0.3, 1])
def test_a_seed_gives_the_same_text_with_drafts_accepted_and_rejected(
    load, kind, temperature, flash
):
    llm, plain = load(kind, DRAFT, flash_attn=flash), load(kind, flash_attn=flash)
    with assert_equals_cold(llm, tolerance=tolerance_for(llm)):
        for seed in (1, 1, 2):
            arguments = {"seed": seed, "temperature": temperature, "repeat_penalty": 1.1, **LONG}
            reply = said(llm(text(0, 50), **arguments))
            if not IS_VULKAN:  # whose rounding flips near ties, so only the logits tell there
                assert reply == said(plain(text(0, 50), **arguments))
            llm.prefix_cache.check()
    stats = llm.prefix_cache.stats()
    if kind in CAN_ROLL_BACK:
        assert (0 if IS_VULKAN else 30) < stats.accepted_tokens < stats.draft_tokens
    else:
        assert stats.draft_tokens == 0


@pytest.mark.parametrize("kind", CAN_ROLL_BACK)
def test_only_accepted_tokens_enter_the_tree_and_others_may_fork_from_them(load, kind):
    llm = load(kind, DRAFT, flash_attn=True)
    whole = said(llm(text(0, 50), **GREEDY))
    llm.prefix_cache.clear()
    for stop in range(20, 28):
        prompt = [*(whole[:stop] + "~").encode(), *text(0, 50)]
        reply = llm(prompt, **GREEDY, stop=None)
        tokens = [*prompt, *said(reply).encode()]
        assert llm.prefix_cache.lookup([*tokens, 1]).matched_tokens == len(tokens) - 1
    assert llm.prefix_cache.stats().entries == 8
    stream = llm(prompt, **GREEDY | {"temperature": 0.5, "seed": 1}, stream=True)
    for _ in stream:  # another request goes on from each step's end, while the stream holds it
        ask(llm.with_cache(), [*llm.eval_tokens, 65], max_tokens=1)
    stats = llm.prefix_cache.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("ending", ["max_tokens", "stop", "eos"])
def test_a_reply_ends_in_the_middle_of_a_draft_where_it_would_have(load, ending):
    llm, theirs = load(cache=DRAFT), stock()
    whole = said(llm(text(0, 50), **GREEDY))
    arguments = {
        "max_tokens": {"max_tokens": 21},
        "stop": {"stop": [whole[18:22]]},
        "eos": {"grammar": LlamaGrammar.from_string("root ::= [ -~]{21}"), "logit_bias": None},
    }[ending]
    ours, expected = (each(text(0, 50), **GREEDY | arguments) for each in (llm, theirs))
    assert ours["choices"] == expected["choices"] and llm.eval_tokens == theirs.eval_tokens
    assert ours["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 10
    chunks = llm(text(0, 50), stream=True, **GREEDY | arguments)
    assert "".join(map(said, chunks)) == said(expected)


@pytest.mark.parametrize(
    "source", ["own namespace", "another", "store=False", "forgotten", "cleared"]
)
def test_drafts_come_only_from_text_that_the_namespace_has_stored(load, source):
    llm, secret = load(cache=DRAFT), words(7, 60)
    ours = llm.with_cache(namespace="a")
    writer = {"another": llm, "store=False": ours.with_cache(store=False)}.get(source, ours)
    writer(secret, max_tokens=1)
    if source == "forgotten":
        ours.prefix_cache.forget(secret[:10])
    if source == "cleared":
        llm.prefix_cache.clear()
    with batches() as seen:
        ours(
            f"! {secret[:30]}",
            grammar=LlamaGrammar.from_string(f"root ::= [\\x{ord(secret[30]):02x}] .*"),
        )
    guessed = bytes(seen[1][0])
    assert guessed.startswith(secret[30:40].encode()) == (source == "own namespace")


@pytest.mark.parametrize(("further_token", "most"), [(0.01, 6), (0.4, 20), (1.0, 60)])
def test_a_drafts_length_follows_the_cost_of_a_longer_batch(load, monkeypatch, further_token, most):
    costing(monkeypatch, further_token)
    llm = load(cache=DRAFT)
    first, _ = steps(llm, text(0, 50), **GREEDY)
    again, count = steps(llm, text(0, 50), **GREEDY)
    assert again == first and count <= most
    assert (llm.prefix_cache.stats().draft_tokens == 0) == (further_token == 1)


@pytest.mark.parametrize("kind", CAN_ROLL_BACK)
def test_drafts_share_batches_with_each_other_and_run_beside_other_requests(load, kind):
    llm = load(kind, DRAFT | {"parallel": 4}, flash_attn=True)
    for seed in range(2):
        llm(text(seed, 20), **GREEDY)
    loop = Stepper(llm)
    for seed in range(3):
        loop.generate(text(seed, 20), 50)
    loop.evaluate(text(5, 300))
    loop.step()  # the prefills
    shapes = loop.step(8)
    assert any(sequences > 1 and length > 1 for sequences, length in shapes)
    loop.finish()
    assert llm.prefix_cache.stats().accepted_tokens > 40


@pytest.mark.parametrize("kind", CAN_ROLL_BACK)
def test_an_interrupt_after_a_draft_is_decoded_leaves_none_of_it(load, kind):
    llm = load(kind, DRAFT)
    llm(text(0, 50), **GREEDY)
    with Fault(1, after=True, calls=["llama_decode"]), pytest.raises(KeyboardInterrupt):
        llm(text(0, 50), **GREEDY | {"temperature": 2, "seed": 3})
    llm.prefix_cache.check()
    assert llm.prefix_cache.stats().entries == 1
    ask(llm, text(0, 60))


@pytest.mark.parametrize("kind", ["dense", "qwen35"])
def test_state_on_disk_serves_with_drafts_and_without(load, kind, tmp_path):
    for number, draft in enumerate([False, True, False]):
        llm = load(kind, {"directory": tmp_path, "draft": draft})
        assert ask(llm, text(0, 100 + 50 * number)).report.disk_tokens >= 100 * bool(number) - 1
        llm.close()


def test_deterministic_logits_are_the_same_with_drafts(load):
    plain, llm = (load(cache={"deterministic": True, "draft": draft}) for draft in (False, True))
    for _ in range(2):
        assert said(llm(text(0, 50), seed=1, **LONG)) == said(plain(text(0, 50), seed=1, **LONG))


def test_a_draft_model_needs_no_array_of_logits_but_scores_can_still_be_read(load):
    llm = load(draft_model=lambda tokens: tokens[-3:])
    llm(text(0, 50), **GREEDY)
    assert "array" not in vars(llm._prefix_frames.latest.scores)
    theirs = stock(logits_all=True)
    theirs.eval(list(llm.eval_tokens))
    np.testing.assert_allclose(llm.scores[:109], theirs.scores[:109], atol=0.01)


def test_the_text_to_draft_from_is_bounded_and_counts_against_ram(load):
    llm = load(cache=DRAFT | {"ram": 320_000})
    for seed in range(30):
        llm.with_cache(namespace=str(seed % 10))(text(seed, 400), max_tokens=1)
        stats = llm.prefix_cache.stats()
        assert stats.memory_bytes <= stats.memory_capacity == 320_000
    assert 5_000 < llm._prefix_loaded.backend.manager.history.nbytes <= 10_000


def guessed(tokens, history=()):
    guess, texts = Guess(), History(10**6)
    for each in history:
        texts.add("", np.array(list(each), np.int32))
    Guesser().extend(guess, np.array(list(tokens), np.int32), texts.of(""), 8, 0.0)
    return bytes(guess.tokens)


def test_the_longest_match_wins_and_then_the_commonest():
    assert guessed(b"abc", [b"xbc1", b"abc23", b"ybc1"]) == b"23"
    assert guessed(b"abc", [b"abc1", b"abc1", b"abc2"]) == b"1"
    assert guessed(b"one two one ") == b"two one "
    assert guessed(b"abc", [b"abc", b"next"]) == guessed(b"q") == b""


def test_costs_are_told_apart_from_a_machine_that_slows_down(monkeypatch):
    monkeypatch.undo()
    costs = BatchCosts()
    for size, seconds in [(1, 1.0), (4, 2.0)] * 5 + [(1, 3.0)] * 30:
        costs.note(size, seconds)
    assert costs.of(1) == pytest.approx(3, rel=0.05)
    assert costs.of(4) == pytest.approx(6, rel=0.1) and costs.of(1) < costs.of(2) < costs.of(4)


@pytest.mark.filterwarnings("ignore:llama_token_get_attr is deprecated")  # llguidance calls it
@pytest.mark.parametrize("kind", ["dense", "qwen35"])
def test_what_a_schema_forces_is_drafted(load, kind):
    keys = {"a_long_name_of_a_field": {"type": "boolean"}, "quite_another_key": {"enum": [1, 2]}}
    schema = {
        "type": "object",
        "properties": keys,
        "required": list(keys),
        "additionalProperties": False,
    }

    def answer(llm):
        vocabulary = guided_vocabulary(llm._model.vocab, ())
        compact = json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        mask = Mask(vocabulary, f"start: %json {compact}", "schema")
        return steps(llm, "Hi", max_tokens=99, seed=1, logits_processor=[mask])

    (ours, few), (theirs, many) = answer(load(kind, DRAFT)), answer(load(kind))
    assert ours == theirs and json.loads(ours).keys() == keys.keys() and few < 0.5 * many
