"""What moved state may and may not be used for. test_splicing.py has the moves themselves."""

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import Reason
from llamaprefix.engine import rotation
from llamaprefix.faults import log_fault
from tests.support import Answer, Chat, Recorder, ask, cold, stock, text, user, words

HEAD, CUT, REST, NEW = text(0, 60), text(1, 80), text(2, 200), text(3, 20)
SHIFT = {"shift": True}


def shifted_by_hand(flash):
    """The last logits after stock code makes the same cut."""
    llm = stock(flash_attn=flash, logits_all=True)
    llm.eval(HEAD + CUT + REST)
    memory = api.llama_get_memory(llm.ctx)
    api.llama_memory_seq_rm(memory, 0, 60, 140)
    api.llama_memory_seq_add(memory, 0, 140, -1, -80)
    llm.n_tokens = 260
    llm.eval(NEW[:1])  # a decode carries the shift out
    api.llama_memory_seq_rm(memory, 0, 260, -1)
    llm.n_tokens = 260
    llm.load_state(llm.save_state())  # this closes the gap, so attention sums in our order
    llm.eval(NEW)
    return llm.scores[279]


@pytest.mark.parametrize("source", ["in the engine", "in RAM", "shared with a stream"])
def test_a_cut_is_closed_and_only_the_new_tokens_are_decoded(load, flash, source):
    llm, bystander = load(cache=SHIFT, flash_attn=flash), Recorder()
    ask(llm, HEAD + CUT + REST, max_tokens=1)
    if source == "in RAM":
        ask(llm, text(9, 1000))
    stream = llm.generate(HEAD + CUT + REST + [10], **bystander.arguments)
    if source == "shared with a stream":
        next(stream)

    predicted = llm.prefix_cache.lookup(HEAD + REST + NEW)
    answer = Answer(llm, HEAD + REST + NEW)
    assert answer.decoded == predicted.decoded_tokens == len(NEW)
    assert (answer.report.approximate, answer.report.shift_tokens) == (True, len(REST))
    assert "approximate" in str(answer.report)
    np.testing.assert_allclose(answer.recorder.rows[279], shifted_by_hand(flash), atol=0.01)

    next(stream)
    bystander.assert_cold(llm)
    assert ask(llm, HEAD + CUT + REST).decoded == 1


def test_shifted_state_serves_only_its_own_chat_in_any_tier(load, flash):
    llm = load(cache=SHIFT, flash_attn=flash)
    ask(llm, HEAD + CUT + REST)
    shifted = Answer(llm, HEAD + REST + NEW)
    for _ in ("in the engine", "in RAM"):
        assert ask(llm, HEAD + REST[:100] + text(4, 50)).cached in (60, 209)
        assert ask(llm.with_cache(namespace="b"), HEAD + REST + NEW).report.shift_tokens == 0
        ask(llm, text(9, 1000))
    onward = Answer(llm, shifted.tokens + text(5, 20))
    assert (onward.decoded, onward.report.approximate) == (21, True)
    assert not llm.prefix_cache.warm(HEAD + REST + NEW).approximate


def test_a_repetitive_chat_loses_its_oldest_turn_fifty_times(load, flash):
    llm = load(cache=SHIFT, flash_attn=flash, n_ctx=2048)
    other, chat = Chat(llm, 2, words(0, 100)), Chat(llm, 1, words(0, 100))
    other.turn()
    for turn in range(56):
        chat.messages.append(user(f"Please go on, please go on with part {turn}."))
        answer = Answer(llm, chat.messages)
        chat.messages.append(answer.message)
        assert answer.report.approximate == (turn > 5)
        assert turn == 0 or answer.decoded <= 62
        if turn >= 5:
            del chat.messages[1:3]
        if turn % 5 == 4:
            untouched = other.turn(5)
            assert untouched.decoded == untouched.new
        llm.prefix_cache.check()


def test_a_short_repeat_is_no_match(load):
    llm = load(cache=SHIFT)
    ask(llm, HEAD + CUT + REST[:40])
    assert ask(llm, HEAD + REST[:40] + NEW).cached == len(HEAD)


def test_nothing_is_shifted_unless_asked_for(load):
    llm = load()
    ask(llm, HEAD + CUT + REST)
    assert ask(llm, HEAD + REST + NEW).cached == len(HEAD)


def test_forgetting_a_chat_removes_the_shifted_state_that_came_from_it(load):
    llm = load(cache=SHIFT)
    ask(llm, HEAD + CUT + REST)
    Answer(llm, HEAD + REST + NEW)
    llm.prefix_cache.forget(HEAD + CUT)
    assert ask(llm, HEAD + REST + NEW).cached == 0


@pytest.mark.parametrize(
    ("kind", "settings", "why"),
    [
        ("dense", {"type_k": llama_cpp.GGML_TYPE_Q8_0}, "quantised"),
        ("dense", {"type_k": llama_cpp.GGML_TYPE_Q4_0}, "quantised"),
        ("recurrent", {}, "not kept by token"),
    ],
)
def test_what_cannot_shift_well_is_decoded_and_the_report_says_why(load, kind, settings, why):
    llm = load(kind, SHIFT, **settings)
    ask(llm, HEAD + CUT + REST)
    report = ask(llm, HEAD + REST + NEW).report
    assert report.reason is Reason.CANNOT_SHIFT
    assert "can't shift" in str(report) and why in str(report)


def test_a_turn_that_fails_its_proof_is_not_used(load, monkeypatch):
    fitted = rotation.Rotation.measured

    def slightly_off(*arguments):
        measured = fitted(*arguments)
        measured.of_blocks[0].layers[1].angles[:] *= 1.001
        return measured

    monkeypatch.setattr(rotation.Rotation, "measured", slightly_off)
    llm = load(cache=SHIFT)
    ask(llm, HEAD + CUT + REST)
    assert "more than a turn" in ask(llm, HEAD + REST + NEW).report.cannot_shift


@pytest.mark.heals
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_fault_in_the_proof_costs_only_the_shift(load, kind, monkeypatch, caplog):
    monkeypatch.setattr(rotation.Rotation, "move_block", lambda *_: [][0])
    log_fault.cache_clear()
    llm = load(kind, SHIFT)
    assert "IndexError" in caplog.text
    ask(llm, HEAD + CUT + REST)
    assert "the log" in ask(llm, HEAD + REST + NEW).report.cannot_shift


def test_saved_state_and_later_scores_are_exact(load):
    llm, prompt, recorder = load(cache=SHIFT, logits_all=True), HEAD + REST + NEW, Recorder()
    llm(HEAD + CUT + REST, max_tokens=1)
    assert llm(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 260
    state = llm.save_state()
    np.testing.assert_allclose(state.scores, cold(llm, prompt), atol=0.01)
    llm.load_state(state)
    llm.eval([65])
    llm.sample(**recorder.arguments)
    recorder.assert_cold(llm)


def test_a_stream_that_outlives_clear_never_enters_anothers_shifted_state(load):
    llm, recorder = load(cache=SHIFT), Recorder()
    stream = llm.with_cache(store=False).generate(HEAD + REST + NEW, **recorder.arguments)
    next(stream)
    llm.prefix_cache.clear()
    ask(llm, HEAD + CUT + REST)
    assert Answer(llm, HEAD + REST + NEW).report.approximate
    next(stream)
    recorder.assert_cold(llm)
