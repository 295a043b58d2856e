"""The scheduler's rules, one step at a time: no threads, and a clock that the test moves."""

import itertools

import numpy as np
import pytest

from llamaprefix.cache.executor import DEFRAG_CELLS
from llamaprefix.cache.reporting import Prompt
from llamaprefix.core.branch import Handle
from llamaprefix.core.planner import Planner
from llamaprefix.errors import Cancelled
from llamaprefix.scheduler import runner
from llamaprefix.scheduler.advice import COSTLY_SECONDS
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.reply import Reply
from llamaprefix.scheduler.request import Params, Request, Status
from llamaprefix.scheduler.scheduler import AWAY_SECONDS, LATE_SECONDS, TURN_SECONDS
from llamaprefix.testing import KINDS
from tests.support import Recorder, batches, needs_free_idle_cells, text


class Stepper:
    """An engine loop on `llm`'s cache, whose steps the test makes itself."""

    def __init__(self, llm, parallel=8):
        self.llm, self.now, self.recorders = llm, 0.0, []
        self.loop = EngineLoop(llm._prefix_loaded.backend.manager, parallel, lambda: self.now)

    def generate(self, prompt, max_tokens=8, **fields):
        recorder = Recorder()
        self.recorders.append(recorder)
        fields["sample"] = lambda tokens, logits: int(recorder(tokens, logits.copy()).argmax())
        return self.evaluate(prompt, reply=Reply(lambda _: b"a", [], max_tokens), **fields)

    def evaluate(self, tokens, handle=None, n_computed=0, stored=None, **fields):
        params = Params(prompt=None if n_computed else Prompt(), **fields)
        ids = np.array(tokens, np.int32)
        request = Request(handle or Handle(), ids, len(ids) - 1, params, n_computed)
        request.arrival, request.stored = self.now, stored
        return self.submit(request)

    def submit(self, request):
        request.thread, request.submitted = id(request.handle), self.now
        self.loop.inbox.append(request)
        return request

    def step(self, count=1):
        """Returns the shape of each batch: its sequences, and the tokens of each."""
        with batches() as seen:
            for _ in range(count):
                self.delay = self.loop.step()
        return [(len(batch), len(batch[0])) for batch in seen]

    def finish(self):
        """Returns every token that is decoded until no request is left."""
        with batches() as seen:
            for _ in range(2000):
                if (delay := self.loop.step()) is None:
                    break
                self.now += delay and AWAY_SECONDS
        assert not self.loop.scheduler
        for recorder in self.recorders:
            recorder.assert_cold(self.llm)
        self.llm.prefix_cache.check()
        return [token for batch in seen for tokens in batch for token in tokens]


@pytest.mark.parametrize("kind", KINDS)
def test_every_step_holds_every_request_that_is_generating(load, kind):
    loop = Stepper(load(kind, {"parallel": 4}, flash_attn=True))
    for seed, max_tokens in enumerate([6, 6, 9]):
        loop.generate(text(seed, 1), max_tokens)
    assert loop.step(3) == [(3, 1)] * 3
    loop.generate(text(3, 1), 4)
    assert loop.step(6) == [(4, 1)] * 3 + [(2, 1), (1, 1), (1, 1)]
    assert loop.finish() == []


def test_no_more_than_parallel_run(load):
    loop = Stepper(load(), parallel=2)
    requests = [loop.generate(text(seed, 1), 2 + seed) for seed in range(3)]
    loop.step()
    assert [each.status for each in requests] == [Status.RUNNING, Status.RUNNING, Status.WAITING]
    assert loop.step(5) == [(2, 1), (2, 1), (1, 1), (1, 1), (1, 1)]


def test_a_long_prefill_is_chunked_between_the_tokens_of_a_stream(load, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_SECONDS", 0)  # as on a model that is slow
    loop = Stepper(load(flash_attn=True))
    loop.generate(text(1, 10), 40)
    loop.step()
    loop.generate(text(2, 640), 1)
    assert loop.step(10) == [(1, 1), (1, 64)] * 10
    loop.finish()


def test_what_is_cached_goes_first(load):
    llm, (cold, half, cached) = load(), (text(seed, 900) for seed in (1, 2, 3))
    llm.prefix_cache.warm(half[:450])
    llm.prefix_cache.warm(cached)
    loop = Stepper(llm, parallel=1)
    for prompt in (cold, half, cached):
        loop.generate(prompt, 1)
    assert loop.finish() == cached[-1:] + half[450:] + cold


def test_a_request_that_has_waited_goes_before_a_cached_one(load):
    llm = load()
    llm.prefix_cache.warm(text(3, 900))
    loop = Stepper(llm, parallel=1)
    loop.generate(text(1, 900), 1)
    loop.now += 4  # a second for each 256 tokens that are not cached
    loop.generate(text(3, 900), 1)
    assert loop.finish() == text(1, 900) + text(3, 900)[-1:]


def test_a_burst_waits_for_the_first_to_decode_their_common_prefix(load):
    loop = Stepper(load(flash_attn=True, n_batch=64))
    first, *others = (loop.generate(text(0, 192) + text(seed, 9), 2) for seed in range(4))
    loop.step(3)
    assert first.n_computed == 192 and {each.status for each in others} == {Status.WAITING}
    assert len(loop.finish()) == 4 * (9 + 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_reply_is_preempted_for_one_that_has_waited_a_turn_and_loses_nothing(load, kind):
    loop = Stepper(load(kind), parallel=1)
    long, short = loop.generate(text(1, 20), 50), loop.generate(text(2, 30), 3)
    loop.step(10)
    assert short.status is Status.WAITING
    loop.now += TURN_SECONDS
    done = long.n_computed
    loop.step()
    assert (long.status, short.status) == (Status.PREEMPTED, Status.RUNNING)
    left = (20 + 49 - done) + (30 + 2 - short.n_computed)
    assert len(loop.finish()) == left


def test_without_ram_nobody_is_preempted_or_planned_again_at_every_step(load, monkeypatch):
    loop, plans, plan = Stepper(load(cache={"ram": 0}, n_ctx=512)), [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: plans.append(1) or plan(*args))
    for seed in range(3):
        loop.generate(text(seed, 300), 100)
    loop.step()
    loop.now += 10 * TURN_SECONDS
    assert len(loop.finish()) == 3 * (300 + 99) - 300 and len(plans) < 12


def test_when_the_pool_fills_the_youngest_is_preempted(load):
    loop = Stepper(load(n_ctx=256, flash_attn=True))
    old, young = (loop.generate(text(seed, 100), 100) for seed in range(2))
    loop.step(40)
    assert (old.status, young.status) == (Status.RUNNING, Status.PREEMPTED)
    left = 2 * 199 - old.n_computed - young.n_computed
    assert len(loop.finish()) == left


def test_a_step_waits_a_moment_for_a_caller_that_samples_for_itself(load):
    loop = Stepper(load())
    loop.generate(text(1, 1), 50)
    hooked = loop.evaluate(text(2, 1))
    assert loop.step() == [(2, 1)]
    assert loop.step() == [] and loop.delay == LATE_SECONDS
    loop.now += LATE_SECONDS / 2
    loop.evaluate(text(2, 2), hooked.handle, n_computed=1)
    assert loop.step() == [(2, 1)]
    loop.now += 2 * LATE_SECONDS
    assert loop.step() == [(1, 1)]  # it is late,
    loop.evaluate(text(2, 3), hooked.handle, n_computed=2)
    assert loop.step(2) == [(2, 1), (1, 1)]  # so the next step doesn't wait for it


def test_a_paused_request_keeps_its_place_only_for_a_moment(load):
    loop = Stepper(load(), parallel=1)
    paused, waiting = loop.generate(text(1, 5), streams=True), loop.generate(text(2, 9))
    loop.step()
    loop.now += AWAY_SECONDS / 2
    assert loop.step() == [] and paused.status is Status.PAUSED
    loop.now += AWAY_SECONDS
    assert loop.step() == [(1, 9)] and waiting.status is Status.RUNNING


def test_a_stream_in_a_shared_batch_runs_only_a_little_ahead_of_its_reader(load):
    loop = Stepper(load())
    unread = loop.generate(text(1, 1), 50, streams=True)
    loop.generate(text(2, 1), 50)
    loop.step(20)
    assert (unread.status, unread.n_computed) == (Status.PAUSED, runner.RUN_AHEAD + 1)


def test_an_aborted_request_leaves_at_the_next_step_whether_it_runs_or_waits(load):
    loop = Stepper(load(), parallel=1)
    requests = [loop.generate(text(seed, 5), 50) for seed in range(2)]
    loop.step()
    for request in requests:
        request.abort()
    assert loop.step() == [] and loop.delay is None
    assert isinstance(requests[1].outputs.get_nowait().error, Cancelled)


def test_a_request_waits_for_the_disk_outside_the_batch(load, tmp_path):
    first = load(cache={"directory": tmp_path})
    first.prefix_cache.warm(text(1, 300))
    first.close()
    loop = Stepper(load(cache={"directory": tmp_path}, flash_attn=False))
    writer = loop.loop.manager.writer
    loop.generate(text(2, 1), 4)
    stored = writer.look_up("", np.array(text(1, 300), np.int32))
    reading = loop.generate(text(1, 300), 1, stored=stored)
    assert loop.step(4) == [(1, 1)] * 4 and reading.status is Status.PREFETCHING
    reading.blobs = {piece: writer.disk.read(piece) for piece in reading.wanted}
    loop.submit(reading)
    assert loop.finish() == text(1, 300)[-1:]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"cache": {"pool_tokens": 4096}}, "flash_attn=True"),
        ({"flash_attn": True}, "a larger pool_tokens"),
        ({"cache": {"pool_tokens": 4096, "parallel": 1}}, "a parallel above 1"),
    ],
)
def test_a_setting_that_keeps_requests_waiting_is_named_once(load, caplog, settings, cure):
    llm = load(**settings)
    own = llm._prefix_loaded.backend.loop.scheduler
    if own._manager.state.pool.idle_cells_cost and settings.get("flash_attn"):
        pytest.skip("here idle cells are not free")
    stepper = Stepper(llm, own.parallel)
    stepper.loop.scheduler.advice = own.advice
    for wait, warnings in ((1, 0), (COSTLY_SECONDS, 1), (COSTLY_SECONDS, 1)):
        for seed in range(2):
            stepper.generate(text(seed, 700))
        stepper.step(2)
        stepper.now += wait
        stepper.finish()
        said = [r.getMessage() for r in caplog.records if r.name == "llamaprefix.settings"]
        assert len(said) == warnings
    assert cure in said[0]


@needs_free_idle_cells
def test_sequences_that_step_together_keep_their_cells_in_stretches(load):
    loop = Stepper(load(flash_attn=True))
    for seed in range(3):
        loop.generate(text(seed, 1), 4 * DEFRAG_CELLS + 1)
    loop.finish()
    in_engine = [seqs for _, seqs in loop.loop.manager.engine.attention_cells()]
    assert in_engine == [cell.sequences for cell in loop.llm.prefix_cache.cells()]
    stretches = [len(list(cells)) for _, cells in itertools.groupby(in_engine)]
    assert stretches == [DEFRAG_CELLS] * 12 + [1] * 3


@needs_free_idle_cells
def test_cells_that_a_fork_shares_are_not_moved(load):
    loop = Stepper(load(flash_attn=True))
    loop.generate(text(1, 70), 3 * DEFRAG_CELLS)
    loop.step()
    loop.generate(text(1, 70) + text(2, 1), 3 * DEFRAG_CELLS)
    loop.finish()
    assert len(loop.loop.manager.engine.attention_cells()) == 70 + 1 + 2 * (3 * DEFRAG_CELLS - 1)
