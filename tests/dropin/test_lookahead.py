"""Idle time goes to a chat's next turn, and costs nobody anything."""

import gc
import threading
import weakref

import numpy as np
import pytest

from llamaprefix import Llama
from llamaprefix.core.branch import Handle
from llamaprefix.errors import Cancelled
from llamaprefix.scheduler.loop import QUIET_SECONDS
from llamaprefix.scheduler.request import Status
from llamaprefix.scheduler.upkeep import warm_up
from llamaprefix.testing import KINDS, tiny_model
from tests.cache.test_reuse import THINKING, TOKEN_BYTES
from tests.scheduler.test_scheduling import Stepper
from tests.support import (
    EOS,
    MODELS,
    QUIET,
    WAIT,
    ask,
    looked_ahead,
    text,
    until,
    user,
    words,
    wrapped,
)

LOOKAHEAD = {"lookahead": True}
AFTER_A_QUESTION = len("\nassistant\n") + 2  # with the two tokens that end and open a turn


def turn(llm, chat, question, max_tokens=40, stream=False):
    """Returns the report, after adding the question and its reply to `chat`."""
    reports = []
    watched = llm.with_cache(on_report=reports.append)
    chat.append(user(question))
    arguments = {"max_tokens": max_tokens, "temperature": 0, "logit_bias": {EOS: -99}}
    reply = watched.create_chat_completion(chat, stream=stream, **arguments)
    if stream:
        content = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in reply)
    else:
        content = reply["choices"][0]["message"]["content"]
    chat.append({"role": "assistant", "content": content})
    return reports[0]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("stream", [False, True])
def test_after_a_pause_only_the_question_is_decoded_though_the_reply_is_rewritten(
    load, kind, stream, flash
):
    llm, chat = load(kind, LOOKAHEAD, THINKING, flash_attn=flash), []
    for number in range(3):
        turn(llm, chat, words(number, 20), stream=stream)
        looked_ahead(llm)
    answer = ask(llm, [*chat, user(words(9, 20))])
    assert answer.decoded == 20 + AFTER_A_QUESTION + len("<think>")
    assert 40 <= answer.report.lookahead_tokens < 60 and "decoded ahead" in str(answer.report)
    assert llm.prefix_cache.stats().lookahead_tokens >= 3 * 40


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_that_left_the_engine_meanwhile_resumes_where_lookahead_ended(load, kind):
    llm, chat = load(kind, LOOKAHEAD, THINKING), []
    turn(llm, chat, words(1, 20))
    looked_ahead(llm)
    ask(llm, text(5, 1000))
    assert ask(llm, [*chat, user(words(9, 20))]).decoded == 20 + AFTER_A_QUESTION + len("<think>")


@pytest.mark.parametrize("kind", KINDS)
def test_the_turn_on_which_trim_cuts_decodes_no_more_than_another(load, kind):
    llm, chat, reports = load(kind, LOOKAHEAD | {"overflow": "trim"}, n_ctx=512), [], []
    for number in range(14):
        reports.append(turn(llm, chat, words(number, 20), max_tokens=20))
        looked_ahead(llm)
    assert len({report.dropped_messages for report in reports}) >= 3
    assert {report.decoded_tokens for report in reports[1:]} == {20 + AFTER_A_QUESTION}
    llm.prefix_cache.check()


def test_it_teaches_the_eviction_policy_nothing_and_counts_as_no_request(load):
    llm, chat = load(cache=LOOKAHEAD, template=THINKING), []
    policy = llm._prefix_loaded.backend.manager.executor.ram.policy
    for number in range(3):
        turn(llm, chat, words(number, 20))
        looked_ahead(llm)
    stats = llm.prefix_cache.stats()
    assert stats.lookahead_tokens and policy.now == stats.hits + stats.misses == 3


def test_it_pushes_nothing_out_of_a_full_cache(load):
    llm, chat = load(cache=LOOKAHEAD | {"ram": 450 * TOKEN_BYTES}), []
    backend = llm._prefix_loaded.backend
    with backend.model.lookahead._working:  # it may start only when all is in place
        turn(llm, chat, words(1, 200))
        other = ask(llm, text(5, 400))
    backend.model.lookahead._work()
    stats = llm.prefix_cache.stats()
    assert (stats.lookahead_tokens, stats.evictions) == (0, 0)
    assert ask(llm, [*other.tokens, 65]).decoded == 2


@pytest.mark.parametrize("view", [{"store": False}, {"reuse": False}])
def test_a_request_that_is_not_cached_gets_no_lookahead(load, view):
    llm = load(cache=LOOKAHEAD)
    turn(llm.with_cache(**view), [], "Hi")
    looked_ahead(llm)
    assert llm.prefix_cache.stats().lookahead_tokens == 0


def test_it_stays_in_the_chats_namespace(load):
    llm, chat = load(cache=LOOKAHEAD), []
    turn(llm.with_cache(namespace="a"), chat, "Hi")
    looked_ahead(llm)
    assert llm.prefix_cache.stats().lookahead_tokens > 0
    assert ask(llm, [*chat, user("More")]).cached == 0


@pytest.mark.parametrize("moment", ["waiting", "decoding"])
def test_a_chat_that_is_forgotten_is_not_brought_back(load, moment):
    llm, chat, began = load(cache=LOOKAHEAD, template=THINKING, n_batch=2), [], threading.Event()
    lock = llm._prefix_loaded.backend.manager.lock

    def hold_the_first(real, *args):
        is_lookahead = threading.current_thread() is not threading.main_thread()
        if moment == "decoding" and is_lookahead and not began.is_set():
            began.set()
            until(lock.is_wanted)
        return real(*args)

    with wrapped("llama_decode", hold_the_first):
        turn(llm, chat, words(1, 20), max_tokens=400)
        assert moment == "waiting" or began.wait(WAIT)
        llm.prefix_cache.clear()
        looked_ahead(llm)
    assert llm.prefix_cache.stats().entries == 0


def test_it_gives_way_at_the_next_step_and_waits_for_quiet(load):
    loop = Stepper(load())

    def lookahead():
        return loop.submit(warm_up(Handle(is_lookahead=True), np.array(text(1, 900), np.int32)))

    first = lookahead()
    assert loop.step() == [(1, 2)] and first.status is Status.RUNNING
    loop.generate(text(2, 30), 1)
    assert loop.step() == [(1, 30)] and isinstance(first.outputs.get_nowait().error, Cancelled)
    too_soon = lookahead()
    assert loop.step() == [] and too_soon.status is Status.FINISHED
    loop.now += QUIET_SECONDS
    lookahead()
    assert loop.finish() == text(1, 900)[2:]


def test_a_chat_that_waits_for_lookahead_keeps_no_model_alive():
    gc.disable()
    try:
        llm = Llama(tiny_model(), prefix_cache=LOOKAHEAD, **QUIET)
        llm.create_chat_completion([user("Hi")], max_tokens=2)
        model, alive = llm._model, weakref.ref(llm)
        del llm
        until(lambda: (alive(), model.model) == (None, None))
    finally:
        gc.enable()
