"""Interrupts, failing engine calls, and other code that uses the context."""

import contextlib
import itertools
import random
import sys

import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import EngineError, StateError
from llamaprefix.testing import KINDS, tiny_lora
from tests.support import Answer, Fault, Meter, Recorder, ask, cold, text, wrapped

A, B = text(0, 100) + text(1, 200), text(0, 100) + text(2, 50)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.sweep
def test_an_interrupt_at_any_engine_call_reaches_the_caller_and_spoils_nothing(load, kind, after):
    llm = load(kind, n_batch=128)
    for nth in itertools.count():
        llm.prefix_cache.clear()
        for prompt in (A, B):
            llm(prompt, max_tokens=2)
        with (
            contextlib.suppress(KeyboardInterrupt),
            Fault(nth, after=after, may_miss=True) as fault,
        ):
            llm(A + text(3, 150), max_tokens=2)
            assert not fault.fired_on
            break
        llm.prefix_cache.check()
        ask(llm, A + text(3, 150), max_tokens=1)
    assert nth > 15


@pytest.mark.heals
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.sweep
def test_an_interrupt_in_the_middle_of_bookkeeping_spoils_nothing(load, kind):
    llm, rng, interrupted = load(kind, {"ram": 450_000}), random.Random(0), 0

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            path = frame.f_code.co_filename
            if not any(part in path for part in ("core", "store", "executor")):
                return None
            if event == "line" and next(lines) == line and frame.f_code.co_name not in generators:
                raise KeyboardInterrupt
            return trace

        return trace

    generators = ("<genexpr>", "ancestry", "subtree")  # traced while they are collected, too
    for round_ in range(150):
        prompt = [A, B, text(3, 150)][round_ % 3] + text(round_, 10)
        sys.settrace(interrupt_at(rng.randrange(900)))
        try:
            llm(prompt, max_tokens=2)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        ask(llm, prompt, max_tokens=1)
    assert interrupted > 40


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_an_interrupted_prefill_resumes_where_it_stopped(load, kind, after):
    llm, prompt = load(kind, n_batch=64), text(0, 900)
    with (
        Meter() as meter,
        Fault(5, after=after, calls=["llama_decode"]),
        pytest.raises(KeyboardInterrupt),
    ):
        llm(prompt)
    assert ask(llm, prompt).decoded == 900 - meter.decoded < 600


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_in_a_logits_processor_reaches_the_caller(load, error):
    def processor(tokens, logits):
        raise error

    llm = load()
    with pytest.raises(error):
        llm(A, logits_processor=[processor])
    assert ask(llm, A).decoded == 1


@pytest.mark.parametrize("kind", KINDS)
def test_an_aborted_decode_is_stocks_error_and_spoils_no_bystander(load, kind):
    llm, recorder = load(kind, n_batch=64), Recorder()
    stream = llm.generate(B, **recorder.arguments)
    next(stream)
    with (
        wrapped("llama_decode", lambda real, *args: real(*args) or 2),
        pytest.raises(EngineError, match="llama_decode returned 2"),
    ):
        llm(A)
    next(stream)
    recorder.assert_cold(llm)
    ask(llm, A)


@pytest.mark.heals
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("failing", [0, 1, 2, 7])
@pytest.mark.sweep
def test_a_failed_restore_under_eviction_is_a_miss(load, kind, failing, caplog):
    llm, rng, calls = (
        load(kind, {"ram": 500_000 if kind == "recurrent" else 1_000_000}, n_ctx=256),
        random.Random(0),
        itertools.count(),
    )
    prompts = [text(seed % 2, 60) + text(seed, 100) for seed in range(16)]

    def restore(real, ctx, data, size, *rest):
        return real(ctx, data, size // 2 if size > 1000 and next(calls) == failing else size, *rest)

    with (
        wrapped("llama_state_seq_set_data", restore),
        wrapped("llama_state_seq_set_data_ext", restore),
    ):
        for _ in range(3):
            for prompt in rng.sample(prompts, 16):
                ask(llm, prompt)
    assert "refused to restore" in caplog.text
    assert llm.prefix_cache.stats().evictions > 0


@pytest.mark.heals
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("meddling", ["clear", "decode", "remove"])
def test_other_code_on_the_context_is_noticed(load, kind, meddling, caplog):
    llm, recorder = load(kind), Recorder()
    stream = llm.generate(A, **recorder.arguments)
    next(stream)
    memory = api.llama_get_memory(llm.ctx)
    if meddling == "clear":
        api.llama_memory_clear(memory, True)
    elif meddling == "decode":
        assert (
            api.llama_decode(llm.ctx, api.llama_batch_get_one((api.llama_token * 2)(65, 66), 2))
            == 0
        )
    else:
        api.llama_memory_seq_rm(memory, 0, 0 if kind in ("recurrent", "hybrid") else 150, -1)
    next(stream)
    recorder.assert_cold(llm)
    ask(llm, [*A, 10])
    assert "other code has used the context" in caplog.text


@pytest.mark.heals
def test_taking_an_adapter_off_the_context_needs_no_clear(load):
    llm = load(lora_path=str(tiny_lora()))
    adapted = ask(llm, A).recorder.rows[299]
    api.llama_set_adapters_lora(llm.ctx, None, 0, None)
    plain = cold(load(), A)[-1]
    assert abs(adapted - plain).max() > 0.09
    assert abs(Answer(llm, A).recorder.rows[299] - plain).max() <= 0.01


@pytest.mark.heals
@pytest.mark.parametrize("discard", ["store=False", "forget"])
def test_discarding_a_tail_does_not_hide_what_other_code_did(load, discard):
    llm = load()
    llm.prefix_cache.warm(A[:100])
    llm.with_cache(store=discard == "forget")(A, max_tokens=1)
    api.llama_memory_clear(api.llama_get_memory(llm.ctx), True)
    api.llama_decode(llm.ctx, api.llama_batch_get_one((api.llama_token * 150)(*text(9, 150)), 150))
    if discard == "forget":
        llm.prefix_cache.forget(A)
    ask(llm, B)


@pytest.mark.heals
def test_loaded_state_that_cannot_be_set_aside_is_an_error_and_no_hang(load):
    llm = load()
    llm.eval(A)
    llm.load_state(llm.save_state())
    with wrapped("llama_state_seq_get_data", lambda *_: 0), pytest.raises(StateError):
        llm.with_cache().prefix_cache.warm(B)
    ask(llm, B)
