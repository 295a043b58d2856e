"""`forget` finds a chat however it was rendered, and nothing that is running brings it back."""

import contextlib
import random

import numpy as np
import pytest
from llama_cpp import llama_chat_format

from llamaprefix import ChatHandler, Llama
from llamaprefix.chat.render.recognition import ChatText
from llamaprefix.core.targets import Overlap
from llamaprefix.engine.saved import first_cells
from llamaprefix.errors import StateError
from llamaprefix.testing import KINDS, tiny_vision_model
from tests.chat.templates import NAMES, TOOLS, assistant, needs_templates, real, results, source
from tests.images import picture, showing
from tests.support import (
    MODELS,
    QUIET,
    Meter,
    Recorder,
    ask,
    is_in_memory,
    is_on_disk,
    looked_ahead,
    system,
    text,
    user,
    words,
)

RULES, SECRET, OTHER = "You keep secrets.", words(1, 300), words(2, 300)
DATED = (
    "{{ strftime_now('%d %b %Y') }} {{ mood }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content | trim + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def said(content):
    return {"role": "assistant", "content": content}


def is_held(llm, folder, secret):
    tokens = list(secret.encode())
    return is_in_memory(llm, tokens) or is_on_disk(folder, tokens)


@pytest.fixture
def today(monkeypatch):
    """Sets the date that templates see."""
    date = ["01 Jan 2030"]
    strftime_now = staticmethod(lambda _: date[0])
    monkeypatch.setattr(llama_chat_format.Jinja2ChatFormatter, "strftime_now", strftime_now)
    return lambda text: date.__setitem__(0, text)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("as_messages", [False, True], ids=["text", "messages"])
def test_a_chat_whose_tail_was_evicted_goes_whole(load, tmp_path, kind, as_messages):
    ram = 1_200_000 if kind == "dense" else 600_000
    llm, secret = load(kind, {"ram": ram, "directory": tmp_path}, n_ctx=2048), words(1, 1540)
    prompt = [user(secret)] if as_messages else secret
    (llm.create_chat_completion if as_messages else llm)(prompt, max_tokens=2)
    llm(words(2, 700))
    assert is_in_memory(llm, text(1, 200)) and not is_in_memory(llm, text(1, 1540)[-200:])
    assert llm.prefix_cache.flush()
    assert llm.prefix_cache.forget(prompt) >= 1540
    assert not is_held(llm, tmp_path, secret) and ask(llm, words(2, 700)).decoded == 1


@pytest.mark.parametrize("given", ["the opening", "all of it"])
@pytest.mark.parametrize("change", ["date", "options", "handler", "date and restart"])
def test_a_chat_is_found_however_it_was_rendered(load, tmp_path, today, given, change):
    def start():
        return load("dense", {"directory": tmp_path}, DATED, chat_handler=ChatHandler(mood="calm"))

    llm, chat = start(), [system(RULES), user(f" {SECRET}\n")]
    for question in ("And then?", "Why?"):
        chat += [ask(llm, chat).message, user(question)]
    ask(llm, [system(RULES), user(OTHER)])
    if change == "options":
        llm.chat_handler = ChatHandler(mood="cross")
    elif change == "handler":
        llm.chat_handler, llm.chat_format = None, "chatml"
    else:
        today("02 Jan 2030")
    if "restart" in change:
        llm.close()
        llm = start()
    assert llm.prefix_cache.forget(chat[:2] if given == "the opening" else chat) > 300
    assert not is_held(llm, tmp_path, SECRET)
    today("01 Jan 2030")
    llm.chat_handler, llm.chat_format = ChatHandler(mood="calm"), None
    assert ask(llm, [system(RULES), user(OTHER)]).decoded == 1


@needs_templates
@pytest.mark.parametrize("name", ["meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"])
@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "on a shared pin"])
def test_yesterdays_chat_is_forgotten_on_a_real_template(load, tmp_path, today, name, is_shared):
    llm = load("dense", {"directory": tmp_path}, source(name), chat_handler=ChatHandler())
    ann, chat = llm.with_cache(namespace="ann"), [system(RULES), user(SECRET)]
    pin = llm.prefix_cache.pin(chat[:1], shared=True) if is_shared else contextlib.nullcontext()
    with pin:
        for question in (SECRET, OTHER):
            ann.create_chat_completion([system(RULES), user(question)], max_tokens=2)
    today("02 Jan 2030")
    assert ann.prefix_cache.lookup(chat).matched_tokens < 200
    assert ann.prefix_cache.forget(chat) > 300
    assert not is_held(llm, tmp_path, SECRET) and is_on_disk(tmp_path, list(OTHER.encode()))


def test_other_replies_go_with_a_chat_but_a_chat_on_the_same_examples_stays(load, tmp_path):
    llm = load(cache={"directory": tmp_path})
    examples = [system(RULES), user("Two and two?"), said("Four.")]
    for seed in range(3):
        reply = ask(llm, [*examples, user(SECRET)], 20, temperature=2, seed=seed).message
    ask(llm, chat := [*examples, user(SECRET), reply, user("Go on")])
    ask(llm, [*examples, user(OTHER)])
    llm.prefix_cache.forget(chat)
    assert not is_held(llm, tmp_path, SECRET)
    assert ask(llm, [*examples, user(OTHER)]).decoded == 1


@pytest.mark.parametrize("length", [20, 80])
def test_a_chat_goes_in_its_trimmed_form_too(load, tmp_path, length):
    llm, chat = load(cache={"directory": tmp_path, "overflow": "trim"}, n_ctx=256), [system(RULES)]
    for seed in range(8):
        chat += [user(words(seed, length))]
        chat += [(answer := ask(llm, chat)).message]
    assert answer.report.dropped_messages
    llm.prefix_cache.forget(chat)
    assert not any(is_held(llm, tmp_path, words(seed, length)) for seed in range(8))


@needs_templates
@pytest.mark.parametrize("name", NAMES)
def test_every_template_shows_a_chat_by_its_text_whole_or_cut_short(name):
    def render(messages, tools=None):
        return real(name).render(messages, tools=tools).encode()

    long = f'A "quoted" path C:\\new,\n\n\ttabs and 中文 {words(3, 60)}'
    for first, second in [("Hi", long), (long, "Yes")]:
        chat = [system(RULES), user(first), said("Hello."), user(second)]
        ours = ChatText(chat, render(chat), render)
        for tools in (None, TOOLS):
            cached = render(chat, tools)
            assert ours.overlap(cached) is Overlap.WHOLE
            assert ours.overlap(cached[: cached.index(b"tabs and")]) is Overlap.START
        assert ours.overlap(render(chat[:2])) is Overlap.START
        opening = ChatText(chat[:2], render(chat[:2]), render)
        assert opening.overlap(render(chat, TOOLS)) is Overlap.WHOLE
        assert not ours.overlap(render([system(RULES), user("High time"), *chat[2:3], user("No")]))
        assert not ours.overlap(render([*chat[:3], user("Something else")]))

    called = assistant("", {"city": "Oslo"}, thought="Hm")
    run = [system(RULES), user(long), called, *results(called)]
    chat = [*run, said("Sunny."), user("Thanks")]
    ours = ChatText(chat, render(chat), render)
    assert ours.overlap(render(run, TOOLS) + b"Another reply") is Overlap.START
    assert not ours.overlap(render([*chat[:-1], user("Something else")]))


def test_a_chat_is_found_though_its_system_prompt_has_a_clock(load, tmp_path):
    llm, chat = load(cache={"directory": tmp_path}), [user(SECRET)]
    for minute in range(3):
        chat += [ask(llm, [system(f"It is 10:0{minute}."), *chat]).message, user("And now?")]
    llm.prefix_cache.forget([system("It is 11:00."), *chat])
    assert not is_held(llm, tmp_path, SECRET)


def test_chats_that_only_end_alike_and_a_pin_that_quotes_one_stay(load):
    llm, ending = load(), [said("Yes."), user("Please go on from where you left off, thank you.")]
    faq = [system(f"Q: {SECRET}\nA: No.")]
    llm.prefix_cache.pin(faq, shared=True)
    ask(bob := llm.with_cache(namespace="bob"), [*faq, user("Hi")])
    for question in (SECRET, OTHER):
        ask(llm, [user(question), *ending])
    for chat in ([user(SECRET), *ending], [user(SECRET)], [*faq, user(" ")]):
        llm.prefix_cache.forget(chat)
    assert ask(llm, [user(OTHER), *ending]).decoded == ask(bob, [*faq, user("Hi")]).decoded == 1


@pytest.mark.parametrize("question", [(), ("What is this?",)], ids=["alone", "with text"])
def test_a_chat_is_known_by_its_images_too(question):
    model, projector = tiny_vision_model()
    handler = ChatHandler(projector)
    with contextlib.closing(Llama(model, n_ctx=1024, chat_handler=handler, **QUIET)) as llm:
        chats = [[system(RULES), showing(picture(seed), *question)] for seed in (1, 2)]
        for chat in chats:
            llm.create_chat_completion(chat, max_tokens=1)
        llm.prefix_cache.forget([system("Other rules" if not question else RULES), chats[0][1]])
        gone, kept = map(llm.prefix_cache.lookup, chats)
        assert gone.decoded_tokens > 20 and kept.decoded_tokens == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["forget", "clear", "clear all"])
def test_a_running_stream_stays_right_and_brings_nothing_back(load, tmp_path, kind, how):
    llm, recorder = load(kind, {"directory": tmp_path, "draft": True}), Recorder()
    ann = llm.with_cache(namespace="ann")
    stream = ann(SECRET, max_tokens=8, stream=True, **recorder.arguments)
    next(stream)
    if how == "forget":
        ann.prefix_cache.forget(SECRET)
    else:
        (llm if how == "clear all" else ann).prefix_cache.clear()
    assert not is_held(llm, tmp_path, SECRET)
    assert len(list(stream)) == 8
    recorder.assert_cold(llm)
    assert llm.prefix_cache.flush() and not is_held(llm, tmp_path, SECRET)
    assert [ask(ann, SECRET).cached for _ in range(2)] == [0, 299]


def test_a_chat_that_was_accepted_but_not_yet_read_stores_nothing(load, tmp_path):
    llm = load(cache={"directory": tmp_path, "lookahead": True})
    stream = llm.create_chat_completion([user(SECRET)], max_tokens=4, stream=True)
    llm.prefix_cache.forget([user(SECRET)])
    assert list(stream)
    looked_ahead(llm)
    assert llm.prefix_cache.flush() and not is_held(llm, tmp_path, SECRET)


def test_low_level_calls_store_again_once_they_start_over(load):
    llm = load()
    llm.prefix_cache.clear()
    llm.eval(text(0, 50))
    assert ask(llm, text(0, 51)).cached == 50


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["forget", "clear"])
def test_another_namespace_is_not_disturbed(load, tmp_path, kind, how):
    cache = {"directory": tmp_path, "ram": 0, "pool_tokens": 2048}
    llm, recorder = load(kind, cache, flash_attn=True), Recorder()
    ann, bob = (llm.with_cache(namespace=name) for name in ("ann", "bob"))
    for question in (SECRET, OTHER):  # they share a block, which must be shortened
        ann(RULES + question)
    stream = bob(text(3, 600), max_tokens=6, stream=True, **recorder.arguments)
    next(stream)
    with Meter() as meter:
        ann.prefix_cache.forget(RULES + SECRET) if how == "forget" else ann.prefix_cache.clear()
        assert meter.copies == 0
        list(stream)
    assert meter.decoded == 5 and not is_held(llm, tmp_path, SECRET)
    recorder.assert_cold(llm)
    assert ask(bob, [*recorder.tokens, 10]).decoded == 1


def test_another_namespaces_lookahead_goes_on(load):
    llm = load(cache={"lookahead": True})
    llm.with_cache(namespace="bob").create_chat_completion([user("Hello")], max_tokens=4)
    llm.with_cache(namespace="ann").prefix_cache.clear()
    looked_ahead(llm)
    assert llm.prefix_cache.stats().lookahead_tokens > 0


def test_a_pin_that_is_being_decoded_survives_the_forgetting_of_another_chat(load):
    llm, once = load(n_batch=64), [SECRET]
    pinning = llm.with_cache(on_progress=lambda *_: once and llm.prefix_cache.forget(once.pop()))
    with pinning.prefix_cache.pin(OTHER):
        assert not once and ask(llm, OTHER).decoded == 1


def test_ram_keeps_no_state_of_a_forgotten_half_of_a_block(load):
    llm = load()
    for prompt in (RULES + SECRET[:200], OTHER, RULES + OTHER[:9], text(5, 9)):
        ask(llm, prompt)
    before = llm.prefix_cache.stats().memory_bytes
    llm.prefix_cache.forget(RULES + SECRET[:9])
    assert before - llm.prefix_cache.stats().memory_bytes > 200 * 1024
    assert ask(llm, RULES + OTHER[:9]).decoded == 1


@pytest.mark.parametrize("kind", [*MODELS, "qwen2vl"])
@pytest.mark.parametrize("settings", [{}, {"flash_attn": True, "type_k": 8, "type_v": 8}], ids=str)
def test_a_block_cut_as_bytes_is_what_the_engine_saves(load, kind, settings):
    llm = load(kind, **settings)
    llm.eval(text(0, 100))
    engine = llm._prefix_loaded.backend.manager.engine
    whole = engine.save_block(0, 20, 100, lambda _: True)
    for count in random.Random(0).sample(range(1, 80), 5):
        expected = engine.save_block(0, 20, 20 + count, lambda _: True)
        np.testing.assert_array_equal(first_cells(whole, count, 80), expected)
    if len(whole):
        with pytest.raises(StateError):
            first_cells(whole[: len(whole) // 2], 5, 80)
