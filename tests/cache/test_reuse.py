"""What is decoded, and what is not."""

import numpy as np
import pytest

from llamaprefix import PinError, Reason
from tests.support import (
    HAS_OLD_FLASH,
    IS_VULKAN,
    MODELS,
    Chat,
    Meter,
    ask,
    cold,
    system,
    text,
    tolerance_for,
    user,
    words,
)

TOKEN_BYTES = 1024  # of the dense tiny model
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


@pytest.mark.parametrize("kind", MODELS)
def test_one_off_prompts_between_turns_cost_a_chat_nothing(load, kind, flash):
    llm = load(kind, flash_attn=flash)
    chat = Chat(llm, 0)
    chat.turn(200)
    for seed in range(1, 31):
        ask(llm, [user("Title: " + words(seed, 60))])
    answer = chat.turn()
    assert answer.decoded == answer.new


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_one_off_prompts_do_not_push_a_live_chat_out_of_a_small_budget(load, kind, flash):
    llm = load(kind, {"ram": 600 * TOKEN_BYTES}, n_ctx=512, flash_attn=flash)
    chat = Chat(llm, 0)
    chat.turn(150)
    chat.turn()
    for seed in range(1, 61):
        ask(llm, text(seed, 150))
    answer = chat.turn()
    assert llm.prefix_cache.stats().evictions > 0
    assert answer.decoded == answer.new


def test_a_new_chat_wins_room_from_chats_that_went_quiet(load):
    llm = load(cache={"ram": 900 * TOKEN_BYTES})
    for seed in (1, 2, 3):
        quiet = Chat(llm, seed)
        for _ in range(4):
            quiet.turn(40)
    chat = Chat(llm, 4)
    for turn in range(5):
        answer = chat.turn(40)
        ask(llm, text(20 + turn, 50))
    assert answer.decoded == answer.new


def test_two_users_on_one_system_prompt_do_not_overwrite_each_other(load, flash):
    llm = load(flash_attn=flash)
    a, b = Chat(llm, 1, words(0, 400)), Chat(llm, 2, words(0, 400))
    a.turn(40)
    assert b.turn(40).cached == len("?system\n") + 400 + len("?\n?user\n")
    for chat in (a, b, a, b):
        answer = chat.turn()
        assert answer.decoded == answer.new


def test_a_shared_prefix_is_held_once_in_either_tier(load, flash):
    llm = load(flash_attn=flash)
    for seed in range(1, 9):
        ask(llm, text(0, 600) + text(seed, 20), max_tokens=1)
    ask(llm, text(9, 1), max_tokens=1)
    stats, distinct = llm.prefix_cache.stats(), 600 + 8 * 20
    if flash and not (HAS_OLD_FLASH or IS_VULKAN):
        assert (stats.engine_tokens, stats.memory_bytes) == (distinct + 1, 0)
    else:
        assert distinct * TOKEN_BYTES < stats.memory_bytes < 1.05 * distinct * TOKEN_BYTES


def test_decoding_starts_at_the_first_changed_token(load, flash):
    llm = load(flash_attn=flash)
    chat = Chat(llm, 1, "Be brief.")
    for _ in range(5):
        last = chat.turn()
    assert ask(llm, chat.messages[:-1], temperature=1, seed=1).decoded == 1  # regenerate

    edited = ask(llm, [*chat.messages[:5], user(chat.messages[5]["content"][:10] + "\t")])
    assert edited.decoded == len("\t?\n?assistant\n")
    answer = chat.turn()  # back on the old branch
    assert answer.decoded == answer.new

    assert ask(llm, last.tokens[:77]).decoded == 1  # a prefix of a cached prompt
    assert ask(llm, last.tokens[:77]).report.reason is Reason.HIT


@pytest.mark.parametrize("kind", MODELS)
def test_a_repeat_decodes_one_token(load, kind, flash):
    llm = load(kind, flash_attn=flash)
    for seed, decoded in [(1, 300), (1, 1), (2, 300), (1, 1), (2, 1)]:
        assert ask(llm, text(seed, 300), max_tokens=40).decoded == decoded


@pytest.mark.parametrize("kind", MODELS)
def test_a_template_that_rewrites_replies_costs_only_the_last_reply(load, kind):
    chat = Chat(load(kind, template=THINKING), 1)
    chat.turn()
    for _ in range(9):
        before = chat.last.prompt_tokens - len("assistant\n<think>")
        assert chat.turn().cached >= before


def test_dead_tails_do_not_push_other_chats_out(load):
    llm = load(cache={"ram": 1100 * TOKEN_BYTES}, template=THINKING)
    other = ask(llm, text(5, 200))
    thinker = Chat(llm, 1)
    for _ in range(10):
        thinker.turn(5, max_tokens=150)
        thinker.messages[-1] = {"role": "assistant", "content": "...</think>Yes."}
    assert llm.prefix_cache.stats().evictions > 0
    assert ask(llm, [*other.tokens, 65]).decoded == 2


def test_a_reply_that_is_tokenized_differently_ends_the_match_there(load):
    llm, merged = load(), 259
    prompt = text(1, 50)
    llm.eval([*prompt, 255, 255, 65])
    report = ask(llm, [*prompt, merged, 65, 66]).report
    assert (report.reason, report.matched_tokens) == (Reason.DIVERGED, 50)
    assert "token 50" in str(report)


def test_a_clock_in_the_system_prompt_is_shown_on_both_sides(load):
    llm = load()
    ask(llm, [system("It is now 10:41. " + words(0, 300)), user("Hi")])
    report = ask(llm, [system("It is now 10:52. " + words(0, 300)), user("Hi")]).report
    assert report.cached_tokens == len("?system\nIt is now 10:")
    assert "10:52" in report.prompt_text and "10:41" in report.cached_text
    assert "10:52" in str(report) and "10:41" in str(report)


def test_a_report_escapes_the_text_that_it_quotes(load):
    llm = load()
    ask(llm, "hello there")
    assert "\x1b" not in str(ask(llm, "hello \x1b[2J").report)


@pytest.mark.parametrize("kind", ["dense", "swa", "recurrent", "hybrid"])
@pytest.mark.parametrize("ram", [0, 500 * TOKEN_BYTES])
@pytest.mark.sweep
def test_a_pinned_system_prompt_outlasts_any_traffic(load, kind, ram):
    llm, rules = load(kind, {"ram": ram}, n_ctx=512), system(words(0, 200))
    llm.prefix_cache.pin([rules])
    for seed in range(1, 101):
        llm(text(seed, 150), max_tokens=1)
    assert ask(llm, [rules, user("Hi")]).cached >= len("?system\n") + 200 + len("?\n?")


def test_pins_are_counted(load):
    llm, prefix = load(cache={"ram": 300 * TOKEN_BYTES}, n_ctx=256), text(0, 200)

    def survives():
        for seed in range(1, 5):
            ask(llm, text(seed, 200))
        return llm.prefix_cache.lookup([*prefix, 65]).cached_tokens == 200

    with llm.prefix_cache.pin(prefix):
        inner = llm.prefix_cache.pin(prefix)
        inner.release()
        inner.release()
        assert survives()
    assert not survives()


@pytest.mark.parametrize("ram", [0, 400 * TOKEN_BYTES])
def test_pins_that_leave_no_room_are_an_error_that_says_so(load, ram):
    llm = load(cache={"ram": ram}, n_ctx=512)
    pins = [llm.prefix_cache.pin(text(seed, 300)) for seed in range(2 if ram else 1)]
    with pytest.raises(PinError, match="pinned prefixes"):
        llm.prefix_cache.pin(text(5, 300))
    with pytest.raises(PinError, match="release a pin"):
        llm(text(6, 300))
    assert ask(llm, [*text(len(pins) - 1, 300), 65]).decoded == 1
    pins.pop().release()
    assert ask(llm, text(6, 300)).decoded == 300


def test_a_pin_that_only_the_engine_held_comes_back_after_an_embedding(load):
    llm = load(cache={"ram": 0}, embedding=True)
    llm.prefix_cache.pin(text(0, 200))
    llm.embed("something else")
    llm("unrelated", max_tokens=1)
    assert ask(llm, [*text(0, 200), 65]).decoded == 1


@pytest.mark.parametrize("kind", MODELS)
def test_reset_after_every_request_still_hits(load, kind):
    llm, tokens = load(kind), text(1, 100)
    for turn in range(3):
        with Meter() as meter:
            llm.eval(tokens)
        assert meter.decoded == (20 if turn else 100)
        logits = np.ctypeslib.as_array(llm._ctx.get_logits(), (llm.n_vocab(),))
        np.testing.assert_allclose(logits, cold(llm, tokens)[-1], atol=tolerance_for(llm))
        llm.reset()
        assert llm.n_tokens == 0
        tokens += text(turn, 20)
