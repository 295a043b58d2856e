"""Chats with images, on tiny vision models, against upstream's handler on a cold stock `Llama`."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from llama_cpp import llama_chat_format as upstream

from llamaprefix import ChatHandler, ConfigError, Llama, PromptError
from llamaprefix.testing import tiny_model, tiny_vision_model
from tests.images import VISION_KINDS, Seen, image_calls, picture, showing
from tests.support import (
    EOS,
    QUIET,
    TOLERANCE,
    Fault,
    Meter,
    Stock,
    looked_ahead,
    system,
    user,
    words,
)

HANDLERS = {
    "upstream": lambda projector: upstream.MTMDChatHandler(str(projector), verbose=False),
    "ours": ChatHandler,
}
ONCE = ["encode", "decode"]
PLAIN = {"temperature": 0, "max_tokens": 12, "logit_bias": {EOS: -100}}


@pytest.fixture(params=VISION_KINDS)
def kind(request):
    return request.param


def seeing(kind, cache=None, handler=HANDLERS["upstream"], seed=0, make=Llama, **settings):
    model, projector = tiny_vision_model(kind, seed=seed)
    settings = {"n_ctx": 2048, "chat_handler": handler(projector), **QUIET, **settings}
    return closing(make(str(model), prefix_cache=cache, **settings))


def text_of(llm, chat):
    return llm.create_chat_completion(chat, **PLAIN)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("handler", HANDLERS)
def test_users_take_turns_asking_about_their_images_and_only_new_text_is_decoded(
    kind, handler, flash
):
    chats = [[system("Look closely."), showing(picture(seed), "What is it?")] for seed in range(5)]
    with seeing(kind, handler=HANDLERS[handler], flash_attn=flash) as llm:
        for turn in range(3):
            for chat in chats:
                seen = Seen(llm, kind, chat)
                assert seen.image_calls == ([] if turn else ONCE)
                assert not turn or seen.text_decoded == seen.report.decoded_tokens <= 30
                assert seen.usage["prompt_tokens"] == seen.report.prompt_tokens
                chat += [seen.message, user("And?")]


def test_a_chat_without_an_image_hits_under_a_vision_handler():
    with seeing("dense") as llm:
        for seed in (1, 2, 1):
            seen = Seen(llm, "dense", [user(words(seed, 100))])
        assert seen.text_decoded == 1


@pytest.mark.parametrize("tier", ["engine", "ram", "disk"])
def test_two_images_of_one_size_never_match_and_one_image_does(kind, tier, tmp_path):
    def ask(llm, seed, question):
        return Seen(llm, kind, [showing(words(1, 40), picture(seed), question)])

    cache = {"engine": {"ram": 0}, "ram": {}, "disk": {"directory": tmp_path}}[tier]
    with seeing(kind, cache, flash_attn=tier == "engine") as llm:
        first = ask(llm, 1, "Who?")
        other = ask(llm, 2, "Who?")
        assert np.abs(first.rows - other.rows).max() > 10 * TOLERANCE
        assert other.image_calls == ONCE and other.report.cached_tokens < 70
        chat = [showing(words(1, 40), picture(1), "Who?"), first.message, user("Why?")]
        if tier != "disk":
            again = Seen(llm, kind, chat)
    if tier == "disk":
        with seeing(kind, cache) as llm:
            assert ask(llm, 3, "Who?").image_calls == ONCE
            again = Seen(llm, kind, chat)
    assert not again.image_calls and getattr(again.report, f"{tier}_tokens") > 16


def test_another_projector_finds_only_the_text_on_disk(tmp_path):
    chat = [showing(words(1, 40), picture(1), "Who?")]
    for seed in (0, 1):
        with seeing("dense", {"directory": tmp_path}, seed=seed) as llm:
            seen = Seen(llm, "dense", chat, seed)
    assert seen.image_calls == ONCE and seen.report.disk_tokens >= 40


@pytest.mark.parametrize("ram", ["2GiB", 600_000, 0])
@pytest.mark.sweep
def test_random_chats_of_large_and_small_images_equal_cold(kind, ram, flash, tmp_path):
    """The large ones cross blocks and pages, and the pool holds about two chats."""
    rng, chats = random.Random(kind), [[]]
    pictures = [picture(1), picture(2), picture(3, 160, 120), picture(4, 8, 200)]
    cache = {"ram": ram, "directory": tmp_path if flash else None, "draft": True}
    with seeing(kind, cache, flash_attn=flash, n_ctx=1536) as llm:
        for _ in range(25):
            earlier = rng.choice(chats)
            parts = rng.choices([*pictures, words(1, 200), words(2, 30), "?"], k=rng.randint(1, 2))
            chat = [*earlier[: rng.choice([0, 2, 2])], showing(*parts)]
            chats.append([*chat, Seen(llm, kind, chat).message])
            if rng.random() < 0.1:
                llm.prefix_cache.forget(chat[:1])


@pytest.mark.parametrize("handler", HANDLERS)
def test_threads_share_batches_and_get_stock_s_text(kind, handler):
    chats = [[showing(picture(seed % 3), words(seed, 20))] for seed in range(6)]
    with seeing(kind, make=Stock, flash_attn=True) as stock:
        expected = [text_of(stock, chat) for chat in chats]
    cache = {"draft": True, "lookahead": True}
    with seeing(kind, cache, HANDLERS[handler], flash_attn=True) as llm:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda chat: text_of(llm, chat), chats)) == expected
        looked_ahead(llm)
        llm.prefix_cache.check()


@pytest.mark.parametrize(
    "handler",
    [upstream.Llava15ChatHandler, upstream.Qwen25VLChatHandler, upstream.MoondreamChatHandler],
)
def test_upstream_s_other_handlers_hit_and_give_stock_s_text(handler):
    def make(projector):
        return handler(str(projector), verbose=False)

    chat = [showing(picture(1), "What is it?")]
    with seeing("qwen2vl", handler=make) as llm, seeing("qwen2vl", None, make, make=Stock) as stock:
        expected = text_of(stock, chat)
        with image_calls() as calls:
            assert text_of(llm, chat) == text_of(llm, chat) == expected
        assert calls == ONCE and type(llm.chat_handler) is handler


def test_a_handler_that_we_don_t_know_runs_as_on_stock():
    class Own(upstream.MTMDChatHandler):
        def __call__(self, **arguments):
            return super().__call__(**arguments)

    with seeing("qwen2vl", handler=lambda path: Own(str(path), verbose=False)) as llm:
        for _ in range(2):
            seen = Seen(llm, "qwen2vl", [showing(picture(1), "Who?")])
            assert seen.image_calls == ["encode and decode"]


def test_our_handler_takes_images_without_the_cache(kind):
    with seeing(kind, False, ChatHandler) as llm:
        Seen(llm, kind, [showing("This", picture(1), "or", picture(2), "?")])


def test_an_image_can_be_pinned_and_scored(kind):
    opening = [showing(picture(1), "Remember this.")]
    chat = [*opening, {"role": "assistant", "content": "Yes."}, user("Well?")]
    with seeing(kind) as llm, llm.prefix_cache.pin(opening):
        with image_calls() as calls:
            assert llm.prefix_cache.score(chat, ["ab"])[0].logprob < 0
        assert not calls and not Seen(llm, kind, chat).image_calls
        other = llm.prefix_cache.lookup([showing(picture(2), "Remember this.")])
        assert other.matched_tokens < 40 and other.diagnose().cause
        assert "Remember this." in str(llm.prefix_cache.picture(text=True))


def test_the_state_after_an_image_can_be_saved_and_gone_on_from(kind):
    def goes_on(llm):
        text_of(llm, [showing(picture(1), "Who?")])
        state = llm.save_state()
        text_of(llm, [user("Something else")])
        llm.load_state(state)
        llm.eval(list(b"and then"))
        return llm.n_tokens, llm.sample(temp=0)

    with seeing(kind) as llm, seeing(kind, make=Stock) as stock:
        assert goes_on(llm) == goes_on(stock)


@pytest.mark.heals
def test_a_fault_anywhere_in_a_chat_with_an_image_leaves_the_cache_sound(kind):
    with seeing(kind) as llm:
        for nth in range(0, 60, 4):
            chat = [showing("See", picture(nth), "Who?")]
            with Fault(nth, after=True, may_miss=nth > 0), contextlib.suppress(KeyboardInterrupt):
                text_of(llm, chat)
            Seen(llm, kind, chat)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (["http://localhost/cat.png"], "data URL"),
        (["data:image/png;base64,AAAA"], "one of PNG"),
        ([picture(1)[:200]], "can't be used"),
        ([picture(1, kind="BMP")], "one of PNG"),
        ([picture(1, 1, 300)], "as long as"),
        ([picture(1)] * 129, "128 images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_image_is_refused_before_anything_is_decoded(parts, cause):
    with seeing("dense", handler=ChatHandler) as llm, Meter() as meter:
        with pytest.raises(PromptError, match=cause):
            llm.create_chat_completion([showing(*parts)])
        assert not meter.decoded


def test_the_smallest_images_and_text_like_a_marker_are_taken(kind):
    with seeing(kind, handler=ChatHandler) as llm:
        assert text_of(llm, [showing(picture(1, 1, 1), "<__media__>", picture(1, 2, 300, "JPEG"))])


def test_images_need_a_projector_of_that_model():
    chat = [showing(picture(1))]
    with pytest.raises(ConfigError, match="mmproj"):
        ChatHandler("missing.gguf")
    for handler, cause in (
        (ChatHandler(), "mmproj"),
        (ChatHandler(tiny_model()), "not a projector"),
    ):
        with (
            seeing("dense", handler=lambda _, h=handler: h) as llm,
            pytest.raises(ValueError, match=cause),
        ):
            llm.create_chat_completion(chat)
