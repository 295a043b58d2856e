"""Sliding-window, recurrent and hybrid models resume only from where a checkpoint was kept."""

import pytest

from llamaprefix import Reason
from tests.support import CHECKPOINTED, Chat, Meter, ask, text, user, words

SMALL_WINDOW = {"swa_full": False, "n_ubatch": 16}


@pytest.fixture(params=[*CHECKPOINTED, "small window"])
def llm(request, load, flash):
    kind, settings = (
        ("swa", SMALL_WINDOW) if request.param == "small window" else (request.param, {})
    )
    return load(kind, n_ctx=2048, flash_attn=flash, **settings)


def push_out(llm):
    llm(text(89, 2000), max_tokens=1)


def test_regenerating_decodes_one_token(llm):
    chat = Chat(llm, 1, words(0, 300))
    chat.turn(max_tokens=60)
    push_out(llm)
    assert ask(llm, chat.messages[:-1]).decoded == 1


def test_another_message_in_place_of_the_reply_resumes_before_the_generation_prompt(llm):
    chat = Chat(llm, 1, words(0, 300))
    first = chat.turn(max_tokens=60)
    push_out(llm)
    answer = ask(llm, [*chat.messages[:-1], user("One more thing.")])
    assert answer.cached == first.prompt_tokens - len("assistant\n")


def test_editing_a_message_resumes_from_the_turn_before_and_says_why(llm):
    chat = Chat(llm, 1, words(0, 100))
    turns = [chat.turn(60) for _ in range(5)]
    push_out(llm)
    answer = ask(llm, [*chat.messages[:5], user(chat.messages[5]["content"][:-5] + "\t" * 5)])
    assert answer.cached >= len(turns[1].tokens) - 1
    if answer.cached < answer.report.matched_tokens:
        assert answer.report.reason is Reason.NO_CHECKPOINT
        assert "checkpoint" in str(answer.report)


def test_a_change_late_in_a_long_text_costs_at_most_the_gap_between_checkpoints(llm):
    ask(llm, text(0, 1900))
    push_out(llm)
    assert ask(llm, text(0, 1500) + [10] * 5).decoded <= 256


def test_a_shared_system_prompt_is_decoded_twice_at_most(llm):
    answers = []
    for seed in range(1, 7):
        answers.append(Chat(llm, seed, words(0, 200)).turn())
        push_out(llm)
    assert [answer.cached >= 200 for answer in answers[2:]] == [True] * 4


def test_without_ram_a_chat_goes_on_at_its_tip_and_otherwise_decodes_again(load):
    llm = load("hybrid", {"ram": 0})
    chat = Chat(llm, 1)
    chat.turn()
    answer = chat.turn()
    assert answer.decoded == answer.new
    again = ask(llm, chat.messages[:-1])
    assert (again.cached, again.report.reason) == (0, Reason.NO_CHECKPOINT)


def test_a_window_is_never_rewound_past_what_the_engine_recycled(load, flash):
    llm = load("swa", {"ram": 0}, flash_attn=flash, **SMALL_WINDOW)
    ask(llm, text(0, 900))
    assert ask(llm, [*text(0, 890), 10]).decoded == 1
    assert ask(llm, [*text(0, 200), 10]).decoded == 201


@pytest.mark.parametrize("kind", ["swa", "hybrid"])
def test_attention_state_is_stored_once_beside_the_checkpoints(load, kind):
    llm = load(kind, n_ctx=2048)
    for seed in range(1, 5):
        ask(llm, text(0, 1500) + text(seed, 100))
    push_out(llm)
    spans = [s for s in llm._prefix_loaded.backend.manager.executor.tree.spans() if s.block]
    attention = sum(block.blob.nbytes for block in {span.block for span in spans})
    assert 1900 * 512 < attention < 1.05 * 1900 * 512  # one layer of 512 bytes a token


def test_under_pressure_a_chat_keeps_the_checkpoints_that_save_the_most(load):
    llm = load("recurrent", {"ram": 9 * 21_000}, n_ctx=2048)  # a state is 19.5 KB
    chat = Chat(llm, 1, words(0, 700))
    for _ in range(12):
        answer = chat.turn()
        assert answer.decoded == answer.new
    assert llm.prefix_cache.stats().evictions > 20
    assert ask(llm, chat.messages[:-1]).decoded == 1
    assert ask(llm, [chat.messages[0], user("Start again.")]).cached >= 512


def test_a_prompt_that_is_evaluated_in_parts_gets_checkpoints_too(llm):
    for seed in range(1, 4):
        llm.reset()
        with Meter() as meter:
            llm.eval(text(0, 50))
            llm.eval(text(9, 400) + text(seed, 20))
        push_out(llm)
    assert meter.decoded == 21


def test_a_long_batch_into_scattered_window_cells_purges_none_that_it_needs(load):
    llm = load("swa", {"ram": 0}, flash_attn=True, **SMALL_WINDOW)
    for seed, length in [(2, 70), (0, 120), (1, 180)]:
        llm.prefix_cache.warm(text(seed, length))
    assert ask(llm, text(0, 360)).cached == 120
