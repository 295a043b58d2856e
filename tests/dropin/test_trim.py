"""A chat that outgrows the context."""

import pytest

from llamaprefix.testing import KINDS
from tests.support import Answer, Chat, ask, system, user, words

TRIM = {"overflow": "trim"}
RULES = words(0, 100)


def test_by_default_it_is_stocks_error_and_the_cache_is_intact(load):
    chat = Chat(load(), 1, RULES)
    chat.turn(500)
    with pytest.raises(ValueError, match="exceed context window of 1024"):
        chat.turn(500)
    del chat.messages[-1]
    answer = chat.turn()
    assert answer.decoded == answer.new


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_with_trim_it_carries_on_and_most_turns_are_exact_hits(load, kind):
    chat, hits = Chat(load(kind, TRIM), 1, RULES), 0
    for _ in range(40):
        answer = chat.turn(20, max_tokens=10)
        prompt, dropped = (
            bytes(t for t in answer.tokens if t < 256).decode(),
            answer.report.dropped_messages,
        )
        assert len(answer.text) == 10
        assert dropped == tuple(range(1, len(dropped) + 1))
        assert chat.messages[len(dropped) + 1]["role"] == "user"
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":  # replies can repeat
                assert (message["content"] in prompt) == (index not in dropped)
        hits += answer.decoded == answer.new
    assert "messages were dropped" in str(answer.report)
    assert hits >= 35


def test_with_shift_too_the_trimming_turn_is_cheap(load):
    chat = Chat(load(cache=TRIM | {"shift": True}), 1, RULES)
    answers = [chat.turn(20, request=Answer, max_tokens=10) for _ in range(40)]
    assert max(answer.decoded for answer in answers[1:]) < 50
    assert answers[-1].report.approximate and answers[-1].report.dropped_messages


def test_room_is_left_for_a_reply_of_any_length(load):
    messages = [system(RULES), *(user(words(seed, 80)) for seed in range(10))]
    llm = load(cache=TRIM)
    assert len(ask(llm, messages, max_tokens=None).text) >= 256
    assert len(ask(llm, messages, max_tokens=500).text) == 500
    assert llm.prefix_cache.lookup(messages).dropped_messages
    assert not ask(llm, messages, max_tokens=5).report.dropped_messages


def test_a_long_agent_run_keeps_its_task_and_each_call_with_its_results(load):
    llm, messages = load(cache=TRIM), [system(RULES), user("Earlier."), user("The task.")]
    for step in range(20):
        messages.append({"role": "assistant", "content": None, "tool_calls": [{"id": str(step)}]})
        messages += [{"role": "tool", "content": words(step, 40)}] * 2
        dropped = ask(llm, messages).report.dropped_messages
        assert not {0, 2, len(messages) - 3} & set(dropped)
        assert all((i in dropped) == (i - i % 3 in dropped) for i in range(3, len(messages)))
    assert len(dropped) > 30


def test_a_last_message_that_cannot_fit_is_stocks_error(load):
    with pytest.raises(ValueError, match="exceed context window"):
        load(cache=TRIM).create_chat_completion([user("a"), user(words(0, 1100))])
