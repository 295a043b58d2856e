"""What is learnt while running stays near the truth for ever, and a fault in it fails nobody."""

import random
from dataclasses import replace

import numpy as np
import pytest

from llamaprefix.cache.fingerprints import route_of
from llamaprefix.core.ngrams import Guess, Guesser, History, Support
from llamaprefix.core.policy import _EDGES, _HORIZON, Policy
from llamaprefix.core.routing import Router
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.faults import log_fault
from llamaprefix.scheduler import runner
from llamaprefix.scheduler.costs import BatchCosts
from llamaprefix.scheduler.drafts import Drafter
from tests.scheduler.test_scheduling import Stepper
from tests.support import EOS, ask, costing, looked_ahead, text, user, wrapped

GREEDY = {"temperature": 0, "max_tokens": 40, "logit_bias": {EOS: -99}}


@pytest.mark.parametrize("switch", [0, 0.5, 3])
def test_costs_stay_near_the_measured_ones_whatever_a_switch_costs(switch):
    costs, rng, size = BatchCosts(), random.Random(0), 1
    for number in range(200_000):
        last, size = size, size if rng.random() < 0.7 else rng.choice([1, 1, 1, 4, 8])
        seconds = 1 + 0.2 * (size - 1) + switch * (size != last)
        costs.note(size, seconds * rng.uniform(0.97, 1.03) * (9 if rng.random() < 0.002 else 1))
        if number % 20_000 == 19_999:
            assert costs.switch == pytest.approx(switch, abs=0.15)
            assert costs.of(8) / costs.of(1) == pytest.approx(2.4, rel=0.25)
            assert costs.of(1) == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("switches", [{1: 0, 2: 0, 3: 2}, {1: 2, 2: 2, 3: 0}])
def test_a_busy_machine_does_not_spoil_the_cost_of_a_size_that_is_seldom_used(switches):
    """No one `switch` is right for all sizes, and a fifth of the decodes wait for a core."""
    costs, rng, size, errors = BatchCosts(), random.Random(0), 1, []
    for number in range(50_000):
        last, size = size, size if rng.random() < 0.8 else rng.choice([1, 2, 3])
        size = 8 if number % 1000 < 20 and number % 2 else min(size, 3)
        seconds = 4 + size + switches.get(size, 1) * (size != last)
        costs.note(size, seconds * (rng.uniform(1, 20) if rng.random() < 0.2 else 1))
        if number % 1000 == 999:
            errors.append(abs(np.log(costs.of(8) / costs.of(1) / 2.4)))
    assert np.median(errors) < np.log(1.3)


def test_a_size_that_was_slow_once_is_tried_again():
    costs = BatchCosts()
    for size, seconds in [(1, 1.0), (4, 50.0)] * 5:
        costs.note(size, seconds)
    assert costs.of(4) > 40
    for _ in range(10_000):
        costs.note(1, 1.0)
    assert costs.of(4) < 2


def test_drafts_go_on_for_long_on_the_real_cost_model(load, monkeypatch):
    """Only the clock is ours: a decode takes what it would on a model whose step is slow."""
    clock, sizes = [0.0], [0]

    def decode(real, ctx, batch):
        clock[0] += 1 + 0.05 * batch.n_tokens + 0.3 * (batch.n_tokens != sizes[-1])
        sizes[:] = [batch.n_tokens]
        return real(ctx, batch)

    class Clock:
        perf_counter = staticmethod(lambda: clock[0])

    monkeypatch.setattr(runner, "time", Clock)
    llm, accepted = load(cache={"draft": True}), []
    with wrapped("llama_decode", decode):
        for number in range(600):
            usage = llm(text(number % 3, 10), **GREEDY | {"max_tokens": 20 + number % 7})["usage"]
            accepted.append(usage["completion_tokens_details"]["accepted_prediction_tokens"])
    costs = llm._prefix_loaded.backend.loop._runner.drafter.costs
    assert sum(accepted[-100:]) >= 0.9 * sum(accepted[100:200]) > 1000
    assert 0.5 < costs.of(1) < 2


def test_a_chance_of_acceptance_follows_the_traffic_after_any_run():
    guesser, support = Guesser(), Support(length=3, agreement=2, is_own=True)
    for share in (0, 1, 0.5):
        for number in range(100_000 if share != 0.5 else 1000):
            guess = Guess()
            guess.append(1, 1.0, support)
            guesser.learn(guess, [int(number % 2 < 2 * share)])
        right, tried = guesser._counts_of(support)
        assert right / tried == pytest.approx(share, abs=0.02) and tried < 300


def test_chunks_come_back_to_their_size_after_a_stall(load, monkeypatch):
    clock, per_token = [0.0], [1.0]

    def decode(real, ctx, batch):
        clock[0] += per_token[0] * batch.n_tokens
        return real(ctx, batch)

    monkeypatch.setattr(runner, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    loop = Stepper(load(flash_attn=True, n_ctx=4096))
    loop.generate(text(0, 5), 200)
    loop.evaluate(text(1, 3000))
    with wrapped("llama_decode", decode):
        assert loop.step(3)[-1] == (1, 64)
        per_token[0] = 0  # as a coarse clock sees it
        assert loop.step(2)[-1] == (1, 512)


@pytest.mark.sweep
def test_the_life_tables_count_exactly_past_their_horizon():
    policy, rng = Policy(), np.random.default_rng(0)
    chats = [rng.integers(1000, size=300, dtype=np.int32) for _ in range(50)]
    for _ in range(2 * _HORIZON + 100):
        index = rng.integers(len(chats))
        kept = chats[index] if len(chats[index]) < 900 and rng.random() < 0.8 else chats[index][:0]
        chats[index] = np.concatenate([kept, rng.integers(1000, size=150, dtype=np.int32)])
        policy.access("", chats[index])
    by_age = policy._idle[(policy.now - np.arange(_HORIZON)) % _HORIZON]
    np.testing.assert_array_equal(policy._waiting, np.add.reduceat(by_age, _EDGES[:-1]))
    assert by_age.min() >= 0 and 1 < policy._ghosts < 5
    assert np.isfinite(policy._worth).all() and 0 < np.max(policy._worth) < 1


def test_a_replica_is_not_shunned_for_ever_for_requests_whose_end_was_never_heard():
    router = Router()
    chat = route_of("", np.array(text(0, 640), np.int32))
    for request in range(100):
        router.sent("a", request, chat)
    assert router.rank(chat, "ab")[0] == "b"
    for _ in range(400):
        router.report("a", frozenset(chat.prints))
    assert router.rank(chat, "ab")[0] == "a"


@pytest.mark.heals
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (BatchCosts, "note"),
        (Guesser, "extend"),
        (Guesser, "learn"),
        (Drafter, "_groups"),
        (History, "add"),
        (Policy, "_fit"),
    ],
)
def test_a_fault_in_a_speed_up_is_logged_and_fails_no_request(
    load, monkeypatch, caplog, owner, name
):
    costing(monkeypatch, further_token=0.01)
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    log_fault.cache_clear()
    llm = load(cache={"draft": True})
    assert [ask(llm, text(0, 50), max_tokens=20).cached for _ in range(3)] == [0, 49, 49]
    assert caplog.text.count("requests go on without it") == 1
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.heals
def test_a_fault_in_lookahead_is_logged_and_fails_no_request(load, monkeypatch, caplog):
    llm = load(cache={"lookahead": True})
    monkeypatch.setattr(type(llm._prefix_loaded.backend.manager), "is_harmless", lambda *_: 1 / 0)
    log_fault.cache_clear()
    first = ask(llm, [user("Hello")])
    looked_ahead(llm)
    assert ask(llm, [user("Hello"), first.message, user("More")]).cached > first.prompt_tokens
    looked_ahead(llm)
    assert "lookahead failed" in caplog.text


def test_a_grammar_that_raises_while_drafting_fails_only_its_own_stream(load, monkeypatch):
    class Broken(QuickProcessor):
        has_failed = False

        def forced(self, tokens):
            self.has_failed = True
            raise ValueError("the grammar is broken")

    def sample(tokens, logits):
        return grammar.forced(tokens) if grammar.has_failed else 65

    costing(monkeypatch, further_token=0.01)
    loop, grammar = Stepper(load(cache={"draft": True}, flash_attn=True)), Broken()
    sound, broken = (loop.generate(text(seed, 20), 20) for seed in range(2))
    broken.params = replace(broken.params, forced=grammar.forced, sample=sample)
    loop.recorders.pop()
    loop.finish()
    *_, last = (broken.outputs.get() for _ in range(broken.outputs.qsize()))
    assert "broken" in str(last.error) and sound.params.reply.n_tokens == 20
