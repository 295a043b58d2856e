"""A right answer passes the checks against cold, though stock's rounding depends on its batches."""

import numpy as np
import pytest

from llamaprefix.testing import assert_equals_cold
from tests.cache.test_state_machine import Traffic
from tests.support import GREEDY, Recorder, ask, cold

# On 0.3.36 with AVX-512, stock's logits for the fourth token of the reply move by 0.013 when the
# reply is decoded in the prompt's batch.
PROMPT = list(b"\"eGC.6rsOyIiJF3Qs&5C.lJzF~4.FI8p'Not*4eX:2v>l!QN<kE98")
REPLY = list(b"^Eg")


@pytest.fixture
def llm(load):
    return load("lfm2", flash_attn=False)


def test_a_reply_that_was_decoded_token_by_token(llm):
    assert ask(llm, PROMPT).tokens[:-1] == PROMPT + REPLY


def test_a_prompt_whose_last_token_was_decoded_alone(llm):
    ask(llm, PROMPT + REPLY, max_tokens=1)
    with assert_equals_cold(llm):
        llm(PROMPT + REPLY, max_tokens=1, **GREEDY)


def test_the_state_machine_takes_that_reply_and_no_other_logits():
    traffic = Traffic("lfm2", flash_attn=False)
    traffic.start_up(ram="1GiB", pool=None, n_batch=512)
    try:
        traffic.llm(PROMPT, max_tokens=4, **GREEDY)
        tokens, logits, report = traffic.witness.samples[-1]
        traffic.answers_equal_cold()
        traffic.witness.samples.append((tokens, logits + 0.03, report))
        with pytest.raises(AssertionError, match="differ from cold"):
            traffic.answers_equal_cold()
    finally:
        traffic.teardown()


def test_logits_that_neither_batching_gives_fail(llm):
    recorder, tokens = Recorder(), PROMPT + REPLY
    recorder(np.array(tokens), cold(llm, tokens)[-1] + 0.03)
    with pytest.raises(AssertionError, match="differ from cold"):
        recorder.assert_cold(llm)
