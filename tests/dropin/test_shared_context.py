"""Other code may use `llm.ctx` as it would stock's, with no `flush()` and no `clear()`."""

import contextlib
import ctypes
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llama_cpp import llama_cpp as api

from llamaprefix import Llama
from llamaprefix.testing import KINDS, tiny_lora, tiny_model
from tests.support import (
    ENGINE_CALLS,
    QUIET,
    TOLERANCE,
    Answer,
    Meter,
    Recorder,
    ask,
    cold,
    is_on_disk,
    stock,
    text,
    tolerance_for,
    until,
    user,
    wrapped,
)

pytestmark = pytest.mark.heals
A, B = text(0, 300), text(1, 300)
# The library as a C extension would see it, past llama-cpp-python's bindings.
UNBOUND = ctypes.CDLL(api._lib._name)


def decode(ctx, tokens, call=None):
    """Append to sequence 0, and return the last logits."""
    ids = (api.llama_token * len(tokens))(*tokens)
    batch = api.llama_batch_get_one(ids, len(tokens))
    assert (call or api.llama_decode)(ctx, batch) == 0
    return np.ctypeslib.as_array(api.llama_get_logits_ith(ctx, -1), (260,)).copy()


def unbound(name):
    function, bound = UNBOUND[name], getattr(api._lib, name)
    function.argtypes, function.restype = bound.argtypes, bound.restype
    return function


def start_again(ctx, tokens):
    api.llama_memory_clear(api.llama_get_memory(ctx), True)
    return decode(ctx, tokens)


def set_adapter(llm, on=True, call=api.llama_set_adapters_lora):
    adapter = api.llama_adapter_lora_init(llm.model, bytes(tiny_lora()))
    given = (api.llama_adapter_lora_p_ctypes * 1)(adapter), int(on), (ctypes.c_float * 1)(1)
    assert call(llm.ctx, *given) == 0


def assert_close(logits, expected, tolerance=TOLERANCE):
    assert np.abs(logits - expected).max() <= tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("in_a_worker", [False, True], ids=["main", "worker"])
@pytest.mark.sweep
def test_decoding_just_after_a_request_is_right_and_costs_the_cache_nothing(
    load, tmp_path, kind, in_a_worker
):
    llm = load(kind, {"directory": tmp_path})
    ctx, expected = llm.ctx, cold(llm, B)[-1]

    def story():
        for seed in range(2, 22):
            llm(text(seed, 200), max_tokens=2)
            assert_close(start_again(ctx, B), expected)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(story).result() if in_a_worker else story()
    assert ask(llm, text(21, 200)).decoded == 1
    llm.close()
    assert ask(load(kind, {"directory": tmp_path}), text(7, 200)).decoded == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_kept", [False, True], ids=["taken afterwards", "kept"])
def test_sequence_0_has_the_last_request_as_on_stock(load, kind, is_kept, flash):
    llm = load(kind, flash_attn=flash)
    ctx = llm.ctx if is_kept else None
    for prompt in (A, B, [*A[:100], 10]):
        llm(prompt, max_tokens=3)
    logits = decode(ctx or llm.ctx, [65])
    assert_close(logits, cold(llm, [*llm.eval_tokens, 65])[-1], tolerance_for(llm))
    assert ask(llm, B).decoded == 1


def test_no_thread_of_ours_touches_the_context_between_requests(load, tmp_path):
    llm = load(cache={"directory": tmp_path, "lookahead": True, "ttl": 0.3})
    llm.create_chat_completion([user("Hello")], max_tokens=3)
    ctx, calls = llm.ctx, []
    llm.with_cache(store=False)(A, max_tokens=2)
    worker = threading.Thread(target=llm.create_chat_completion, args=[[user("Hi")]])
    worker.start()
    worker.join()
    with contextlib.ExitStack() as stack:
        for name in (*ENGINE_CALLS, "llama_synchronize"):
            stack.enter_context(wrapped(name, lambda real, *a: calls.append(real) or real(*a)))
        until(lambda: not llm.prefix_cache.stats().entries)
        time.sleep(0.1)
    assert not calls
    assert_close(decode(ctx, [65]), cold(llm, [*llm.eval_tokens, 65])[-1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["decode", "decode past the bindings", "load a state"])
def test_a_sequence_that_was_rewritten_to_the_same_length_is_not_reused(load, kind, how):
    llm, other = load(kind), load(kind)
    llm.eval(A)
    if how == "decode":
        start_again(llm.ctx, B)
    elif how == "load a state":
        other.eval(B)
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size(other.ctx, 0))()
        api.llama_state_seq_get_data(other.ctx, state, len(state), 0)
        assert api.llama_state_seq_set_data(llm.ctx, state, len(state), 0)
    else:
        unbound("llama_memory_clear")(api.llama_get_memory(llm.ctx), True)
        decode(llm.ctx, B, unbound("llama_decode"))
    llm.reset()
    ask(llm, [*A, 10])


def test_eval_goes_on_from_cells_that_were_shifted_by_hand_and_caches_none(load):
    def story(llm):
        llm.eval(A)
        memory = api.llama_get_memory(llm.ctx)
        api.llama_memory_seq_rm(memory, 0, 10, 110)
        api.llama_memory_seq_add(memory, 0, 110, -1, -100)
        llm.n_tokens -= 100
        llm.eval([65])
        return np.ctypeslib.as_array(api.llama_get_logits(llm.ctx), (260,)).copy()

    llm, theirs = load(), stock()
    assert_close(story(llm), story(theirs))
    ask(llm, [*A[:200], 65, 66])


def test_an_adapter_that_is_set_past_the_bindings_between_two_evals_poisons_nothing(load, tmp_path):
    llm = load(cache={"directory": tmp_path})
    llm.eval(A[:5])
    set_adapter(llm, True, unbound("llama_set_adapters_lora"))
    llm.eval(A[5:])
    llm.close()
    ask(load(cache={"directory": tmp_path}), [*A, 10])


def test_reading_logits_and_resetting_the_counters_lose_nothing(load, caplog):
    llm = load(cache={"ram": 0})
    llm.eval(A)
    assert_close(np.ctypeslib.as_array(api.llama_get_logits(llm.ctx), (260,)), cold(llm, A)[-1])
    api.llama_perf_context_reset(llm.ctx)
    assert ask(llm, [*A, 10]).decoded == 1 and not caplog.text


@pytest.mark.parametrize("clears", [False, True], ids=["no clear", "clear"])
@pytest.mark.parametrize("is_bound", [True, False], ids=["bindings", "past the bindings"])
def test_state_is_neither_reused_nor_stored_across_an_adapter(load, tmp_path, clears, is_bound):
    llm, adapted = load(cache={"directory": tmp_path}), load(lora_path=str(tiny_lora()))
    call = api.llama_set_adapters_lora if is_bound else unbound("llama_set_adapters_lora")
    ask(llm, A)
    assert llm.prefix_cache.flush()
    set_adapter(llm, True, call)
    if clears:
        llm.prefix_cache.clear()
    for prompt, cached in ((A, 0), (B, 0), (A, 299)):
        answer = Answer(llm, prompt)
        answer.recorder.assert_cold(adapted)
        assert answer.cached == cached
    assert not llm.prefix_cache.flush() and not is_on_disk(tmp_path, B)

    set_adapter(llm, False, call)
    assert ask(llm, A).report.disk_tokens == (0 if clears else 299)
    assert ask(llm, B).cached == 0
    llm.close()
    assert ask(load(cache={"directory": tmp_path}), B).decoded == 1


def test_an_adapter_that_is_set_and_removed_within_one_reply_leaves_nothing(load, tmp_path):
    llm, recorder = load(cache={"directory": tmp_path}), Recorder()
    for number, _ in enumerate(llm(A, max_tokens=9, stream=True, **recorder.arguments)):
        if number in (2, 5):
            set_adapter(llm, on=number == 2)
    assert ask(llm, [*recorder.tokens, 10]).cached > 300
    llm.close()
    assert ask(load(cache={"directory": tmp_path}), [*recorder.tokens, 11]).cached > 300


def test_a_model_that_is_loaded_with_an_adapter_keeps_its_directory(load, tmp_path):
    llm = load(cache={"directory": tmp_path}, lora_path=str(tiny_lora()))
    ask(llm, A)
    assert llm.ctx and ask(llm, A).decoded == 1 and llm.prefix_cache.flush()


def test_a_program_that_never_takes_the_context_gets_no_guard(load):
    llm = load(embedding=True, logits_all=True, verbose=True)
    with Meter() as meter:
        llm(A, logprobs=1, logits_processor=[lambda _, logits: logits])
        llm.load_state(llm.save_state())
        llm.embed("text")
        llm.eval(B)
        llm.sample()
    assert llm._prefix_loaded.backend.manager.guard is None and not meter.probes


@pytest.fixture
def copied(tmp_path):
    """A model on a file of the test's own, with one prompt stored."""
    path = shutil.copy(tiny_model(), tmp_path / "model.gguf")
    with contextlib.closing(
        Llama(path, n_ctx=1024, prefix_cache={"directory": tmp_path / "kv"}, **QUIET)
    ) as llm:
        llm(A, max_tokens=1)
        assert llm.prefix_cache.flush()
        yield llm, path


def test_weights_that_are_written_over_poison_nothing(load, tmp_path, copied):
    llm, path = copied
    with path.open("r+b") as file:
        file.write(tiny_model(seed=1).read_bytes())
    for prompt in (A, B):
        answer = Answer(llm, prompt)
        answer.recorder.assert_cold(load(weights=1))
        assert answer.cached == 0
    assert not llm.prefix_cache.flush() and not is_on_disk(tmp_path / "kv", B)
    llm.close()
    later = load(cache={"directory": tmp_path / "kv"})
    assert [ask(later, prompt).cached for prompt in (A, B)] == [299, 0]


@pytest.mark.parametrize("how", ["touched", "renamed", "replaced"])
def test_weights_that_stay_the_same_in_memory_keep_their_directory(load, tmp_path, copied, how):
    llm, path = copied
    if how == "touched":
        os.utime(path, (1, 1))
    elif how == "renamed":
        path.rename(tmp_path / "moved.gguf")
    else:
        shutil.copy(tiny_model(seed=1), tmp_path / "new.gguf").replace(path)
    assert Answer(llm, A).cached == 299
    llm(B, max_tokens=1)
    assert llm.prefix_cache.flush()
    assert ask(load(cache={"directory": tmp_path / "kv"}), B).decoded == 1
