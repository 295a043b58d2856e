"""A fault at any call that moves state between the mirror and the pool leaves no wrong state."""

import contextlib
import itertools

import pytest

from llamaprefix.engine import mirror
from tests.support import (
    GREEDY,
    Answer,
    Fault,
    ask,
    mirror_short_chats,
    needs_free_idle_cells,
    text,
    wrapped,
)

KINDS = ["dense", "swa", "hybrid", "qwen35"]
LOADS = ["llama_state_seq_set_data", "llama_state_seq_set_data_ext"]
CHANGES = [*LOADS, "llama_memory_seq_cp", "llama_memory_seq_rm"]
pytestmark = [needs_free_idle_cells, pytest.mark.host_only, pytest.mark.heals]


def swap_all_out(llm):
    llm._prefix_loaded.backend.manager.change(lambda executor: executor.isolate(None))


class Chats:
    """Four open streams fill the mirror, and each is ahead of what the pool has of it."""

    def __init__(self, llm):
        self.llm, self.tokens, self.streams = llm, [], []
        llm.prefix_cache.clear()
        for n in range(4):
            self.streams.append(llm(text(n, 40), max_tokens=9, stream=True, **GREEDY))
            said = "".join(next(self.streams[-1])["choices"][0]["text"] for _ in range(3))
            self.tokens.append(text(n, 40) + list(said.encode())[:-1])
        engine = llm._prefix_loaded.backend.manager.engine
        assert sum(copy.is_ahead for copy in engine._copies.values()) == 4

    def fork_one(self):
        self.llm(self.tokens[0] + text(9, 3), max_tokens=1)

    def push_one_out_of_the_mirror(self):
        self.llm(text(4, 70), max_tokens=3, **GREEDY)

    def swap_one_out(self):
        def swap_out_the_first(executor):
            if branch := next(iter(executor.state.branches.values()), None):
                executor.swap_out(branch)

        self.llm._prefix_loaded.backend.manager.change(swap_out_the_first)

    def pin_one(self):
        self.llm.prefix_cache.pin(self.tokens[0]).release()

    def assert_whole(self):
        """First from the engine's cells, and then from what RAM has saved of them."""
        self.llm.prefix_cache.check()
        ask(self.llm, self.tokens[1] + text(7, 3), 1)
        swap_all_out(self.llm)
        for tokens, stream in zip(self.tokens, self.streams, strict=True):
            stream.close()
            ask(self.llm, tokens + text(8, 3), 1)


ACTIONS = [Chats.fork_one, Chats.push_one_out_of_the_mirror, Chats.swap_one_out, Chats.pin_one]
each_action = pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.__name__)


@pytest.fixture(params=KINDS)
def llm(request, load, monkeypatch):
    mirror_short_chats(monkeypatch, after_tokens=1)
    monkeypatch.setattr(mirror, "_RECENT", 0)
    cache = {"tune": True, "lookahead": False, "ram": "16MiB", "parallel": 8}
    return load(request.param, cache, n_ctx=512, n_gpu_layers=0)


@contextlib.contextmanager
def refusal(which, calls=LOADS):
    """llama.cpp finds those of the states that it loads too short. Yields a list of their sizes."""
    count, refused = itertools.count(), []

    def load(real, ctx, data, size, *rest):
        if next(count) in which:
            refused.append(size)
            size -= 5
        return real(ctx, data, size, *rest)

    with contextlib.ExitStack() as stack:
        for name in calls:
            stack.enter_context(wrapped(name, load))
        yield refused


@contextlib.contextmanager
def interrupt(nth, calls):
    with (
        Fault(nth, after=True, calls=calls, may_miss=nth > 0) as fault,
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield fault


@each_action
def test_a_refused_copy_leaves_no_wrong_state(llm, action):
    for nth in itertools.count():
        chats = Chats(llm)
        with refusal([nth]) as refused:
            action(chats)
        chats.assert_whole()
        if not refused:
            break
    assert nth > 0


@each_action
@pytest.mark.parametrize("calls", [LOADS[:1], LOADS[1:]], ids=["blocks", "checkpoints"])
def test_copies_that_are_all_refused_leave_no_wrong_state(llm, action, calls):
    chats = Chats(llm)
    with refusal(range(10**6), calls):
        action(chats)
    chats.assert_whole()


@pytest.mark.parametrize("calls", [LOADS[:1], LOADS[1:]], ids=["blocks", "checkpoints"])
def test_a_request_is_answered_though_every_copy_is_refused(llm, calls):
    """Three checkpoints use up its retries. Then only a short part of it suits the mirror."""
    for length in (100, 150, 200):
        llm.prefix_cache.warm(text(5, length))
    llm(text(5, 230) + text(6, 10), max_tokens=3, **GREEDY)
    swap_all_out(llm)
    with refusal(range(10**6), calls):
        answer = Answer(llm, text(5, 230) + text(7, 200))
    answer.recorder.assert_cold(llm)
    llm.prefix_cache.check()


@each_action
@pytest.mark.parametrize("is_second", [False, True], ids=["one", "one during the retry"])
@pytest.mark.sweep
def test_an_interrupt_leaves_no_wrong_state(llm, action, is_second):
    for nth in itertools.count():
        chats = Chats(llm)
        if is_second:  # the pool then has a state that is ahead of what it is known to have
            with interrupt(1, LOADS):
                chats.fork_one()
        with interrupt(nth, CHANGES) as fault:
            action(chats)
        chats.assert_whole()
        if not fault.fired_on:
            break
