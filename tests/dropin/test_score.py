"""`prefix_cache.score`, against a cold evaluation."""

import numpy as np
import pytest

from llamaprefix import PromptError
from llamaprefix.testing import KINDS
from tests.support import MODELS, Meter, Stock, cold, text, tolerance_for, user, words


def expected(llm, prompt, continuation):
    rows = Stock.logits_to_logprobs(cold(llm, [*prompt, *continuation]))[len(prompt) - 1 : -1]
    return rows[np.arange(len(continuation)), continuation]


def assert_cold(llm, prompt, continuations, scores):
    for continuation, score in zip(continuations, scores, strict=True):
        values = expected(llm, prompt, continuation)
        np.testing.assert_allclose(score.token_logprobs, values, atol=tolerance_for(llm))
        assert score.logprob == pytest.approx(sum(score.token_logprobs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_questions_on_two_alternating_prefixes_decode_each_token_about_once(load, kind):
    llm, asked, distinct = load(kind), [], set()
    with Meter() as meter:
        for number in range(200):
            prompt = text(number % 2, 400) + text(number // 2, 30)
            continuations = [text(4 * number + choice, 6) for choice in range(4)]
            asked.append((prompt, continuations, llm.prefix_cache.score(prompt, continuations)))
    for prompt, continuations, _ in asked:
        for whole in (bytes(prompt + each) for each in continuations):
            distinct |= {hash(whole[:end]) for end in range(1, len(whole) + 1)}
    assert meter.decoded <= 1.05 * len(distinct)
    for each in asked[::10]:
        assert_cold(llm, *each)
    llm.prefix_cache.check()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("how", ["plain", "no ram", "store=False", "reuse=False"])
def test_scores_equal_cold_however_little_may_be_kept(load, kind, how, flash):
    llm = load(kind, {"ram": 0} if how == "no ram" else None, flash_attn=flash, n_batch=32)
    view = llm.with_cache(store=how != "store=False", reuse=how != "reuse=False")
    continuations = [text(1, 70), text(1, 70), text(1, 1), text(2, 5)]
    for _ in range(2):
        assert_cold(
            llm, text(0, 90), continuations, view.prefix_cache.score(text(0, 90), continuations)
        )
    llm.prefix_cache.check()
    assert (llm.prefix_cache.stats().entries == 0) == (how == "store=False")


def test_text_and_messages_are_scored_and_the_greedy_reply_is_known(load):
    llm, chat = load(), [user(words(1, 20))]
    reply = llm.create_chat_completion(chat, max_tokens=5, temperature=0)["choices"][0]["message"]
    greedy, other, nothing = llm.prefix_cache.score(chat, [reply["content"], "~~~", ""])
    assert (greedy.is_greedy, other.is_greedy) == (True, False) and greedy.logprob > other.logprob
    assert (nothing.logprob, nothing.token_logprobs) == (0, ())
    assert_cold(llm, b"Hello", [list(b" you")], llm.prefix_cache.score("Hello", [" you"]))


@pytest.mark.parametrize(
    ("prompt", "continuations", "cause"),
    [
        ("", ["a"], "empty"),
        ("Hi", "yes", "a list of texts"),
        ("Hi", [[999]], "out of range"),
        ("Hi", [None], "flat list"),
        ("Hi", ["a" * 1023], "exceed context window"),
    ],
)
def test_bad_input_is_named_before_anything_is_decoded(load, prompt, continuations, cause):
    llm = load()
    with Meter() as meter, pytest.raises(PromptError, match=cause):
        llm.prefix_cache.score(prompt, continuations)
    assert meter.decoded == 0
