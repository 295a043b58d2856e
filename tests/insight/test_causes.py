"""Each kind of lost reuse is named, and what is merely new is not."""

import copy
import dataclasses
import logging
import pickle
import types

import pytest

from llamaprefix import Cause, ClosedError, StateError
from llamaprefix.insight import causes
from llamaprefix.testing import KINDS
from llamaprefix.testing.prose import prose
from tests.cache.test_reuse import THINKING, TOKEN_BYTES
from tests.support import Chat, ask, system, text, user, words

RULES = words(0, 300)
WITH_TOOLS = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": words(seed, 80)}}
    for seed, name in enumerate(("get_time", "get_weather", "book"))
]


def clocked(minute, question="Hi"):
    return [system(f"It is now 10:{minute:02}. {RULES}"), user(question)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_clock_is_named_with_its_message_its_text_and_its_cost(load, kind):
    llm = load(kind)
    ask(llm, clocked(41))
    diagnosis = ask(llm, clocked(52, "Hello")).report.diagnose()
    assert (diagnosis.cause, diagnosis.message, diagnosis.role) == ("changing_value", 0, "system")
    assert "10:52" in diagnosis.prompt_text and "10:41" in diagnosis.cached_text
    assert 300 <= diagnosis.lost_tokens <= 325
    assert all(part in str(diagnosis) for part in ("message 0", "10:52", "10:41", "Move what"))


def test_a_clock_is_found_though_another_chat_had_more_of_its_digits(load):
    llm, rules = load(), words(0, 100)
    mine = [user(words(1, 200)), {"role": "assistant", "content": "So."}, user("And?")]
    ask(llm, [system(f"{rules} 10:41:07"), *mine[:1]])
    ask(llm, [system(f"{rules} 10:52:08"), user(words(2, 200))])
    diagnosis = ask(llm, [system(f"{rules} 10:52:09"), *mine]).report.diagnose()
    assert (diagnosis.cause, diagnosis.message) == (Cause.CHANGING_VALUE, 0)
    assert "10:41:07" in diagnosis.cached_text and 200 <= diagnosis.lost_tokens <= 240


def test_a_clock_ahead_of_one_sentence_many_times(load):
    llm, rules = load(), "Be brief, please. " * 20
    ask(llm, f"10:41. {rules}")
    diagnosis = ask(llm, f"10:52. {rules}").report.diagnose()
    assert (diagnosis.cause, diagnosis.lost_tokens) == (Cause.CHANGING_VALUE, len(rules) + 2)


def test_a_clock_is_found_on_disk_after_a_restart(load, tmp_path):
    before = load(cache={"directory": tmp_path})
    ask(before, clocked(41))
    before.close()
    llm = load(cache={"directory": tmp_path})
    assert not llm.with_cache(namespace="other").prefix_cache.lookup(clocked(52)).cached_text
    report = ask(llm, clocked(52)).report
    assert report.reason == "diverged" and "10:41" in report.cached_text
    assert report.diagnose().cause is Cause.CHANGING_VALUE


def test_a_changing_value_at_the_very_start_of_plain_text(load):
    llm = load()
    ask(llm, f"41 {RULES}")
    diagnosis = llm.prefix_cache.lookup(f"52 {RULES}").diagnose()
    assert (diagnosis.cause, diagnosis.message) == (Cause.CHANGING_VALUE, None)


def test_a_value_that_changes_in_the_middle_of_a_character(load):
    llm = load()
    ask(llm, f"星期一 {RULES}")
    diagnosis = ask(llm, f"星期三 {RULES}").report.diagnose()
    assert diagnosis.cause is Cause.CHANGING_VALUE
    assert (diagnosis.prompt_text[:3], diagnosis.cached_text[:3]) == ("星期三", "星期一")


def test_messages_may_be_objects(load):
    llm, reports = load(), []
    for minute in (41, 52):
        messages = [types.SimpleNamespace(**message) for message in clocked(minute)]
        llm.with_cache(on_report=reports.append).create_chat_completion(messages, max_tokens=1)
    assert (reports[1].diagnose().message, reports[1].diagnose().role) == (0, "system")


@pytest.mark.parametrize("how", ["clear", "forget"])
def test_what_was_forgotten_is_not_quoted(load, how):
    llm = load()
    ask(llm, f"secret {RULES}")
    report = llm.prefix_cache.lookup(f"public {RULES}")
    assert "secret" in report.diagnose().cached_text
    llm.prefix_cache.clear() if how == "clear" else llm.prefix_cache.forget("secret")
    assert report.diagnose().cause is Cause.NONE


def test_tools_in_another_order(load):
    llm = load(template=WITH_TOOLS)
    ask(llm, [user("Hi")], tools=TOOLS)
    diagnosis = ask(llm, [user("Hi")], tools=[TOOLS[1], TOOLS[0], TOOLS[2]]).report.diagnose()
    assert diagnosis.cause is Cause.REORDERED_TOOLS and diagnosis.lost_tokens > 240


@pytest.mark.parametrize("fewer", [TOOLS[1:], TOOLS[:2], TOOLS[::2]], ids=["first", "last", "mid"])
@pytest.mark.parametrize("step", [1, -1], ids=["removed", "added"])
def test_a_tool_more_or_less(load, fewer, step):
    llm, messages = load(template=WITH_TOOLS), [system(RULES), user("Hi")]
    *_, report = [ask(llm, messages, tools=tools).report for tools in (TOOLS, fewer)[::step]]
    assert (report.diagnose().cause, report.diagnose().message) == (Cause.CHANGED_TOOLS, None)


def test_a_clock_beside_the_names_of_tools_is_still_a_clock(load):
    llm = load(template=WITH_TOOLS)
    for minute in (41, 52):
        rules = system(f"10:{minute}. Use get_time, get_weather or book. {RULES}")
        report = ask(llm, [rules, user("Hi")], tools=TOOLS).report
    assert (report.diagnose().cause, report.diagnose().message) == (Cause.CHANGING_VALUE, 0)


def test_another_answer_to_the_same_question_is_no_fault(load):
    llm = load()
    for answer in ("Yes", "No"):
        reply = {"role": "assistant", "content": answer}
        report = ask(llm, [user("Yes or No?"), reply, user("No doubt?")]).report
    assert report.diagnose().cause is Cause.NONE


def test_history_that_the_template_rewrites(load):
    llm = load(template=THINKING)
    chat = Chat(llm, 1)
    reply = chat.turn(max_tokens=100).text
    chat.messages[-1] = {"role": "assistant", "content": f"{reply[:40]}</think>{reply[40:-1]}"}
    diagnosis = chat.turn().report.diagnose()
    assert (diagnosis.cause, diagnosis.message) == (Cause.REWRITTEN_HISTORY, 1)
    assert diagnosis.role == "assistant" and "<think>" in diagnosis.cached_text
    assert 55 <= diagnosis.lost_tokens <= 60


def test_a_reply_that_is_tokenized_differently(load):
    llm, merged = load(), 259
    llm.eval([*text(1, 50), 255, 255, *text(2, 40)])
    diagnosis = ask(llm, [*text(1, 50), merged, *text(2, 40), *text(3, 20)]).report.diagnose()
    assert (diagnosis.cause, diagnosis.lost_tokens) == (Cause.RETOKENIZED, 40)


def test_trimmed_history_among_other_chats(load):
    llm = load()
    chat, other = Chat(llm, 1, RULES), Chat(llm, 2, RULES)
    for _ in range(4):
        chat.turn(60)
        other.turn(60)
    del chat.messages[1:3]
    diagnosis = chat.turn().report.diagnose()
    assert (diagnosis.cause, diagnosis.message) == (Cause.TRIMMED_HISTORY, 1)
    assert diagnosis.lost_tokens > 3 * 60


@pytest.mark.parametrize(
    ("cache", "budget"),
    [
        ({"ram": 400 * TOKEN_BYTES}, "ram"),
        ({"ram": 0}, "pool_tokens"),
        ({"ram": 0, "disk": 400 * TOKEN_BYTES}, "disk"),
    ],
)
def test_an_eviction_names_the_budget(load, tmp_path, cache, budget):
    llm = load(cache=cache | ({"directory": tmp_path} if "disk" in cache else {}), n_ctx=512)
    for seed in range(6):
        ask(llm, text(seed, 300))
        llm.prefix_cache.flush()
    llm.with_cache(namespace="other").prefix_cache.clear()
    for report in (llm.prefix_cache.lookup(text(0, 320)), ask(llm, text(0, 320)).report):
        diagnosis = report.diagnose()
        assert (diagnosis.cause, diagnosis.budget) == (Cause.EVICTED, budget)
        assert 290 <= diagnosis.lost_tokens <= 300 and f"Raise {budget}" in str(diagnosis)


def test_what_was_forgotten_or_never_stored_was_not_evicted(load):
    llm = load()
    ask(llm, text(1, 300))
    llm.prefix_cache.forget(text(1, 10))
    ask(llm.with_cache(store=False), text(2, 300))
    assert [ask(llm, text(s, 320)).report.diagnose().cause for s in (1, 2)] == [Cause.NONE] * 2


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_no_checkpoint(load, kind):
    llm = load(kind)
    ask(llm, [system(words(0, 150)), user("Hi")])
    diagnosis = ask(llm, [system(words(0, 150)), user("Good day")]).report.diagnose()
    assert (diagnosis.cause, diagnosis.message) == (Cause.NO_CHECKPOINT, 1)
    assert diagnosis.lost_tokens > 150


def test_new_conversations_new_turns_and_edits_are_no_fault(load):
    llm = load()
    chats = [Chat(llm, seed, rules) for seed, rules in enumerate([RULES, RULES, None, None])]
    reports = [chat.turn(70).report for _ in range(2) for chat in chats]
    reports.append(ask(llm, chats[0].messages[:-1]).report)  # regenerated
    reports.append(ask(llm, [*chats[0].messages[:3], user(words(50, 70))]).report)  # edited
    other_reply = {"role": "assistant", "content": words(51, 70)}
    reports.append(ask(llm, [*chats[1].messages[:2], other_reply, user("So?")]).report)
    assert {(each.diagnose().cause, each.diagnose().lost_tokens) for each in reports} == {
        ("none", 0)
    }


def test_new_texts_with_the_same_words_are_no_fault(load):
    llm = load()
    reports = [ask(llm, [user(prose(seed, 400, len))]).report for seed in range(8)]
    assert {report.diagnose().cause for report in reports} == {Cause.NONE}


def test_another_namespace_is_never_quoted_or_counted(load):
    llm = load(cache={"ram": 0}, n_ctx=512)
    for minute in (41, 42):
        ask(llm.with_cache(namespace="a"), clocked(minute))
    for minute in (41, 52):
        assert llm.prefix_cache.lookup(clocked(minute)).diagnose().cause is Cause.NONE


def test_nothing_is_diagnosed_until_it_is_asked_for(load, monkeypatch):
    llm, calls = load(), []
    monkeypatch.setattr(causes, "likeliest", lambda *args: calls.append(args))
    reports = [ask(llm, f"{minute} {RULES[:200]}").report for minute in range(3)]
    assert not calls
    reports[-1].diagnose()
    assert calls


def test_a_report_is_still_plain_data(load):
    llm = load()
    ask(llm, clocked(41))
    report = ask(llm, clocked(52)).report
    assert set(vars(report)) == set(dataclasses.asdict(report))
    for other in (pickle.loads(pickle.dumps(report)), copy.deepcopy(report)):
        assert other == report
        with pytest.raises(StateError, match="original"):
            other.diagnose()
    llm.close()
    with pytest.raises(ClosedError):
        report.diagnose()


def test_a_costly_miss_that_keeps_coming_back_logs_one_warning_without_text(load, caplog):
    llm = load()
    for seed in range(8):
        llm(text(seed, 400), max_tokens=1)
    llm.create_chat_completion(clocked(0), max_tokens=1)
    llm.create_chat_completion(clocked(1), max_tokens=1)
    assert not caplog.records
    for minute in range(2, 30):
        llm.create_chat_completion(clocked(minute), max_tokens=1)
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("llamaprefix.misses", logging.WARNING)
    assert "message 0 ('system')" in record.message and "Move what changes" in record.message
    assert "10:" not in record.message and RULES[:8] not in record.message


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 0, 1), (2, 1, 0)], ids=str)
@pytest.mark.parametrize("is_chat", [False, True])
def test_passages_in_another_order(load, order, is_chat):
    llm = load()
    for seeds in ((0, 1, 2), order):
        context = "".join(f"Passage {n}: {words(5 + seed, 90)}\n" for n, seed in enumerate(seeds))
        report = ask(llm, [system(RULES), user(context)] if is_chat else context).report
    diagnosis = report.diagnose()
    assert diagnosis.cause is Cause.REORDERED_PASSAGES and "one order" in diagnosis.cure


def test_passages_in_another_order_whose_numbers_begin_alike(load):
    llm = load()
    for numbers in ((3, 1, 11), (11, 2, 4), (10, 6, 8), (1, 11, 3)):
        report = ask(llm, [user("".join(f"[{n}] {words(n, 120)}\n" for n in numbers))]).report
    diagnosis = report.diagnose()
    assert diagnosis.cause is Cause.REORDERED_PASSAGES and diagnosis.lost_tokens > 3 * 110


def test_the_cure_for_a_clock_that_opens_the_last_message_works(load):
    llm = load()
    for minute in (41, 52):
        report = ask(llm, [user(f"10:{minute}. {RULES}")]).report
    assert "to the end of the last message" in report.diagnose().cure
    for minute in (41, 52):
        answer = ask(llm, [user(f"{RULES} 10:{minute}.")])
    assert answer.cached > len(RULES) and answer.report.diagnose().cause is Cause.NONE


def test_another_system_prompt_with_some_of_the_same_paragraphs_is_not_reordered(load):
    llm, first, second = load(), words(10, 80), words(11, 80)
    ask(llm, [system(words(1, 200) + first + second), user("Hi")])
    report = ask(llm, [system(words(2, 200) + second + first), user("Hi")]).report
    assert report.diagnose().cause is Cause.NONE


def test_a_stripped_thought_is_not_retokenized_though_its_markup_begins_alike(load):
    llm, merged, markup = load(), 259, list(b"</think>")
    llm.eval([*text(1, 50), 255, 255, *markup, *text(2, 60), *text(3, 80)])
    diagnosis = ask(llm, [*text(1, 50), merged, *markup, *text(3, 80)]).report.diagnose()
    assert diagnosis.cause not in (Cause.RETOKENIZED, Cause.NONE)
