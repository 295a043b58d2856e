"""What is not a list of tokens: images, embeddings and loaded state."""

import copy
import ctypes
import random

import numpy as np
import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import PromptError, StateError
from llamaprefix.testing import KINDS
from tests.support import Chat, Meter, Recorder, ask, cold, stock, text, user

PATCHES = 8


def decode_image(ctx, image, position):
    """Decode embeddings in sequence 0, as llama.cpp's multimodal helper does."""
    pixels = np.random.default_rng(image).normal(size=PATCHES * 64).astype(np.float32)
    batch = api.llama_batch_init(PATCHES, 64, 1)
    batch.n_tokens = PATCHES
    ctypes.memmove(batch.embd, pixels.ctypes.data, pixels.nbytes)
    for i in range(PATCHES):
        batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = position + i, 1, 0, 0
    assert api.llama_decode(ctx, batch) == 0
    api.llama_batch_free(batch)


def image_handler(*, llama, messages, stream=False, logits_processor=None, **_):
    """The steps of upstream's image handlers. The message is the image's seed."""
    llama.reset()
    llama._ctx.kv_cache_clear()
    llama.eval(text(0, 40))
    decode_image(llama._ctx.ctx, int(messages[0]["content"]), llama.n_tokens)
    llama.input_ids[llama.n_tokens : llama.n_tokens + PATCHES] = 0
    llama.n_tokens += PATCHES
    llama.eval(text(1, 10))
    prompt = llama.input_ids[: llama.n_tokens].tolist()
    return llama.create_completion(
        prompt, max_tokens=6, temperature=0, stream=stream, logits_processor=logits_processor
    )


def rows(request):
    recorder = Recorder()
    request(**recorder.arguments)
    return np.array(list(recorder.rows.values()))


def look(llm, image):
    return rows(lambda **more: llm.create_chat_completion([user(str(image))], **more))


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_text_with_another_image_gets_its_own_answer(load, kind):
    llm, theirs = load(kind, chat_handler=image_handler), stock(kind, chat_handler=image_handler)
    ask(llm, text(2, 100))
    assert np.abs(look(theirs, 1) - look(theirs, 2)).max() > 0.09
    for image in (1, 2, 1):
        np.testing.assert_allclose(look(llm, image), look(theirs, image), atol=0.01)
        llm.prefix_cache.check()
    assert ask(llm, text(0, 40) + [0] * PATCHES + text(1, 10)).cached == 0
    assert ask(llm, text(2, 100)).decoded == 1
    with pytest.raises(PromptError, match="evaluates its own prompt"):
        llm.prefix_cache.lookup([user("1")])


@pytest.mark.parametrize("kind", KINDS)
def test_streams_about_images_take_turns_with_each_other_and_with_text(load, kind):
    llm, theirs = load(kind, chat_handler=image_handler), stock(kind, chat_handler=image_handler)
    recorders = {image: Recorder() for image in (1, 2)}
    streams = [
        llm.create_chat_completion([user(str(image))], stream=True, **recorder.arguments)
        for image, recorder in recorders.items()
    ]
    for _ in zip(*streams, strict=True):
        ask(llm, text(2, 100))
    for image, recorder in recorders.items():
        np.testing.assert_allclose(list(recorder.rows.values()), look(theirs, image), atol=0.01)


def test_an_image_handler_may_be_called_by_hand(load):
    def by_hand(llm):
        return rows(lambda **more: image_handler(llama=llm, messages=[user("1")], **more))

    llm = load()
    ask(llm, text(0, 40) + [0] * PATCHES + text(1, 10))
    np.testing.assert_allclose(by_hand(llm), by_hand(stock()), atol=0.01)


def test_positions_that_other_code_added_are_gone_on_from_but_never_cached(load):
    def story(llm):
        llm.eval(text(0, 40))
        decode_image(llm.ctx, 1, 40)
        llm.n_tokens += PATCHES
        llm.eval([65])
        return rows(llm.sample)

    llm = load()
    np.testing.assert_allclose(story(llm), story(stock()), atol=0.01)
    assert llm.prefix_cache.stats().entries == 0


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_between_two_turns_is_stocks_and_costs_the_chat_nothing(load, kind):
    llm, texts = load(kind, embedding=True), ["one text", "and then another"]
    chat = Chat(llm, 1)
    chat.turn(100)
    for ours, theirs in zip(
        llm.embed(texts), stock(kind, embedding=True).embed(texts), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=0.01)
    llm.prefix_cache.check()
    answer = chat.turn()
    assert answer.decoded == answer.new


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [(300, 20), (20, 300)])
@pytest.mark.parametrize("logits_all", [False, True])
def test_states_load_in_either_order_here_and_in_stock(load, kind, lengths, logits_all, flash):
    settings = {"logits_all": logits_all, "flash_attn": flash}
    llm, theirs, states = load(kind, **settings), stock(kind, **settings), []
    ask(llm, text(0, 50))
    for length in lengths:
        llm.reset()
        llm.eval(text(length, length))
        states.append(llm.save_state())
    for state in states * 2:
        for target in (llm, theirs):
            recorder = Recorder()
            target.load_state(state)
            assert target.n_tokens == state.n_tokens
            target.eval([65])
            target.sample(**recorder.arguments)
            recorder.assert_cold(llm)
        llm.prefix_cache.check()
    assert ask(llm, text(0, 50)).decoded == 1


def test_a_completion_goes_on_from_loaded_state_but_never_caches_it(load):
    theirs, llm, recorder = stock(), load(), Recorder()
    theirs.eval(text(0, 200))
    llm.load_state(theirs.save_state())
    with Meter() as meter:
        reply = llm(text(0, 210), max_tokens=1, **recorder.arguments)
        llm(text(0, 230), max_tokens=1, **recorder.arguments)
    recorder.assert_cold(llm)
    assert (meter.decoded, llm.prefix_cache.stats().entries) == (30, 0)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 200


def test_a_loaded_window_is_not_rewound_past_its_cells(load):
    llm, recorder = load("swa", swa_full=False, n_ubatch=16), Recorder()
    llm.eval(text(0, 900))
    state = llm.save_state()
    llm.prefix_cache.clear()
    llm.load_state(state)
    llm([*text(0, 200), 10], **recorder.arguments)
    recorder.assert_cold(llm)


def damaged(state, **changes):
    state = copy.copy(state)
    vars(state).update(changes)
    if "llama_state_size" not in changes:
        state.llama_state_size = len(state.llama_state)
    return state


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_or_foreign_state_is_an_error_and_changes_nothing(load, kind):
    llm = load(kind)
    llm.eval(text(0, 100))
    good = llm.save_state()
    others = [stock("swa" if kind == "dense" else "dense"), stock(kind, n_ctx=2048)]
    others += [stock(kind, flash_attn=True)] * (kind != "recurrent")
    for other in others:
        other.eval(text(1, 1500 if other.n_ctx() > 1024 else 30))
    size = len(good.llama_state)
    for bad in [
        *(other.save_state() for other in others),
        *(
            damaged(good, llama_state=good.llama_state[:cut])
            for cut in (0, 3, 30, size // 2, size - 1)
        ),
        damaged(good, llama_state=good.llama_state[:99], llama_state_size=size),
        damaged(good, llama_state=random.Random(0).randbytes(size)),
        damaged(good, n_tokens=200),
    ]:
        with pytest.raises(StateError):
            llm.load_state(bad)
        llm.prefix_cache.check()
        assert llm.n_tokens == 100
    assert ask(llm, text(0, 101)).decoded == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_in_a_state_never_aborts_or_reaches_the_cache(load, kind):
    llm, rng, refused = load(kind), random.Random(0), 0
    llm.eval(text(0, 12))
    good = llm.save_state()
    for _ in range(300):
        data = bytearray(good.llama_state)
        data[rng.randrange(200)] ^= 1 << rng.randrange(8)
        try:
            llm.load_state(damaged(good, llama_state=bytes(data)))
            llm.eval([65])
        except RuntimeError:
            refused += 1
    assert refused > 20
    llm.reset()
    assert ask(llm, text(0, 13)).decoded == 1


def test_sampling_straight_after_other_code_decoded_uses_its_logits(load):
    llm = load()
    llm.eval(text(0, 40))
    api.llama_decode(llm.ctx, api.llama_batch_get_one((api.llama_token * 2)(65, 66), 2))
    llm.n_tokens += 2
    np.testing.assert_allclose(rows(llm.sample), cold(llm, [*text(0, 40), 65, 66])[-1:], atol=0.01)


def test_positions_added_to_another_requests_sequence_are_refused(load, flash):
    llm = load(flash_attn=flash)
    llm.eval(text(1, 40))
    ctx = llm.ctx
    llm.with_cache(namespace="a").eval(text(0, 40))
    decode_image(ctx, 1, 40)
    llm.n_tokens += PATCHES
    with pytest.raises(StateError, match="another request's tokens"):
        llm.eval([65])


def test_loading_a_state_before_every_turn_soon_gives_way_to_the_cache(load):
    theirs, llm, decoded = stock(), load(), []
    theirs.eval(text(0, 200))
    state = theirs.save_state()
    for length in range(300, 900, 100):
        llm.load_state(state)
        with Meter() as meter:
            llm(text(0, length), max_tokens=1)
        decoded.append(meter.decoded)
    assert decoded == [100, 200, 500, 100, 100, 100]


def test_clear_drops_loaded_state_too(load):
    llm = load()
    llm.eval(text(0, 200))
    llm.load_state(llm.save_state())
    llm.prefix_cache.clear()
    assert llm(text(0, 210))["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
