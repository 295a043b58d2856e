"""Signal handlers, finalizers, forks, Ctrl-C and exits, at the worst moments."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading

import pytest

from llamaprefix import ClosedError, LlamaPrefixError
from llamaprefix.testing import KINDS, assert_equals_cold, tiny_model
from tests.support import ENGINE_CALLS, EOS, WAIT, ask, text, until, user, words, wrapped

NO_END = {"logit_bias": {EOS: -99}}
CHATS = [text(0, 60) + text(seed, 200) for seed in range(3)]


@contextlib.contextmanager
def after_every_engine_call(action):
    """`action` runs where a signal's handler would: as the call returns. Yields its results."""
    results, is_acting = [], threading.local()

    def wrapper(real, *args):
        result = real(*args)
        if not getattr(is_acting, "now", False):
            is_acting.now = True
            try:
                results.append(action())
            finally:
                is_acting.now = False
        return result

    with contextlib.ExitStack() as stack:
        for name in ENGINE_CALLS:
            stack.enter_context(wrapped(name, wrapper))
        yield results
    assert results, "it never ran"


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


def run_script(body, folder, **settings):
    program = f"""
import os, sys, threading, time
from llamaprefix import Llama
llm = Llama({str(tiny_model())!r}, n_ctx=1024, verbose=False, **{settings!r})
{body}
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=WAIT)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode()


def take_turns(llm, during):
    with assert_equals_cold(llm), during as results:
        for prompt in CHATS * 2:
            llm(prompt, max_tokens=3, **NO_END)
    llm.prefix_cache.check()
    return results


@pytest.mark.parametrize("kind", KINDS)
def test_a_signal_handler_may_read_the_cache_at_any_moment(load, kind):
    llm, seen = load(kind, n_ctx=512), []
    cache = llm.prefix_cache
    with handling(signal.SIGUSR1, lambda: seen.append((cache.stats(), cache.picture()))):
        take_turns(llm, after_every_engine_call(lambda: signal.raise_signal(signal.SIGUSR1)))
    assert seen[-1][0].hits >= 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["complete", "clear", "lookup"])
def test_a_signal_handler_that_would_change_the_cache_gets_an_error(load, kind, change):
    llm = load(kind, n_ctx=512)
    act = {
        "complete": lambda: llm("Hi"),
        "clear": llm.prefix_cache.clear,
        "lookup": lambda: llm.prefix_cache.lookup("Hi"),
    }[change]

    def refused():
        with pytest.raises(LlamaPrefixError, match="signal handler"):
            act()

    take_turns(llm, after_every_engine_call(refused))


@pytest.mark.parametrize("kind", KINDS)
def test_the_collector_may_release_a_pin_at_any_moment(load, kind):
    llm = load(kind, n_ctx=512)

    def pinning(prefix):
        with llm.prefix_cache.pin(prefix):
            yield

    generators = [pinning(text(0, 20 + length % 40)) for length in range(120)]
    for generator in generators:
        next(generator)
    del generator
    take_turns(llm, after_every_engine_call(lambda: generators and generators.pop() and None))
    assert not generators and "pinned" not in str(llm.prefix_cache.picture())


def test_a_signal_handler_may_close_the_model_in_the_middle_of_a_decode(load, tmp_path):
    llm = load(cache={"directory": tmp_path}, n_ctx=4096)
    ask(llm, CHATS[0])
    model, closing = llm._model, iter([llm.close])
    with after_every_engine_call(lambda: next(closing, int)()), pytest.raises(ClosedError):
        while True:
            llm(CHATS[1], max_tokens=None, **NO_END)
    until(lambda: model.model is None)
    assert ask(load(cache={"directory": tmp_path}), CHATS[0]).decoded == 1


@pytest.mark.heals
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", range(4))
def test_after_any_number_of_ctrl_cs_answers_are_right_and_close_frees_the_model(load, seed):
    llm, rng, interrupted, is_armed = load(), random.Random(seed), 0, False
    hook = {"logits_processor": [lambda _, logits: logits]} if seed % 2 else {}

    def ctrl_c():
        if is_armed:
            raise KeyboardInterrupt

    gc.collect()
    with handling(signal.SIGALRM, ctrl_c):
        for _ in range(2000):
            chat = [user(words(rng.randrange(3), 30))]
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-3))
                list(llm.create_chat_completion(chat, max_tokens=20, stream=True, **NO_END, **hook))
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
                interrupted += 1
            if interrupted == 300:
                break
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert interrupted == 300
    ask(llm, chat)
    model = llm._model
    llm.close()
    assert model.model is None


def test_close_leaves_no_writer_for_the_interpreter_to_freeze(load, tmp_path):
    before = set(threading.enumerate())
    for seed in range(10):
        llm = load(cache={"directory": tmp_path})
        llm(text(seed, 300), max_tokens=1)
        llm.close()
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("ending", ["llm.close()", "", "sys.exit()"])
@pytest.mark.sweep
def test_a_script_exits_whatever_its_threads_are_doing(tmp_path, ending):
    body = f"""
def work():
    try:
        while True:
            llm(str(time.time()) * 20, max_tokens=200)
    except RuntimeError:
        pass
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
llm("Hi")
time.sleep(0.1)
{ending}
"""
    for _ in range(2):
        run_script(body, tmp_path, prefix_cache={"directory": "kv"}, n_threads=1, n_threads_batch=1)


@pytest.mark.parametrize("cache", [{}, {"directory": "kv"}], ids=str)
def test_a_child_that_is_forked_beside_running_requests_gets_right_answers(tmp_path, cache):
    body = """
ARGUMENTS = dict(max_tokens=30, temperature=0, logit_bias={258: -99})
expected, stop = llm("Hello", **ARGUMENTS)["choices"], threading.Event()
def work(number):
    while not stop.is_set():
        list(llm(f"{number} {time.time()}", stream=True, **ARGUMENTS))
threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
for thread in threads:
    thread.start()
for _ in range(10):
    time.sleep(0.02)
    stream = llm("Hello", stream=True, **ARGUMENTS)
    first = next(stream)["choices"][0]["text"]
    if not (child := os.fork()):
        rest = "".join(chunk["choices"][0]["text"] for chunk in stream)
        answers = []
        worker = threading.Thread(target=lambda: answers.append(llm("Hello", **ARGUMENTS)))
        worker.start()
        worker.join()
        llm.prefix_cache.check()
        os._exit(not (first + rest == expected[0]["text"] and answers[0]["choices"] == expected))
    print(os.waitpid(child, 0)[1], end="", flush=True)
stop.set()
"""
    assert (
        run_script(body, tmp_path, prefix_cache=cache, n_threads=2, n_threads_batch=2) == "0" * 10
    )
