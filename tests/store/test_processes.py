"""Several processes on one directory, and processes that die."""

import multiprocessing
import random
import time

import pytest

from llamaprefix import Llama
from llamaprefix.store import upkeep
from llamaprefix.store.directory import Directory
from llamaprefix.testing import tiny_model
from tests.support import QUIET, ask, text

WAIT = 120
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["llamaprefix", "llamaprefix.testing", "pytest"])


def prompt(seed):
    return text(0, 100) + text(seed % 3, 170) + [32 + seed // 90] + text(seed, 30)


def open_store(kind, directory, **cache):
    return Llama(tiny_model(kind), prefix_cache={"directory": directory, **cache}, **QUIET)


def write_forever(kind, directory, first, confirmed):
    llm = open_store(kind, directory)
    confirmed.send(None)
    for seed in range(first, first + 80):
        llm(prompt(seed), max_tokens=1)
        if llm.prefix_cache.flush():
            confirmed.send(seed)
    time.sleep(WAIT)


def assert_sound(directory):
    store = Directory(directory)
    with store.writing() as index:
        assert store.sweep(index) == 0
    assert upkeep.damaged(store, list) == {}


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.sweep
def test_a_killed_writer_loses_nothing_that_flush_confirmed(kind, tmp_path):
    rng, confirmed = random.Random(0), []
    for moment in range(50):
        ours, theirs = PROCESSES.Pipe(duplex=False)
        writer = PROCESSES.Process(target=write_forever, args=(kind, tmp_path, 80 * moment, theirs))
        writer.start()
        assert ours.poll(WAIT) and ours.recv() is None
        if moment % 2:  # on a slow machine, every other kill comes before the first flush
            assert ours.poll(WAIT)
        time.sleep(rng.uniform(0, 0.08))
        writer.kill()
        writer.join()
        new = []
        while ours.poll():
            new.append(ours.recv())
        confirmed += new
        llm = open_store(kind, tmp_path).with_cache(store=False)
        ask(llm, prompt(80 * moment + len(new)))  # the one that was being written
    assert len(confirmed) > 10
    assert [seed for seed in confirmed if ask(llm, prompt(seed), max_tokens=1).decoded != 1] == []
    assert_sound(tmp_path)


def share_the_work(kind, directory, worker, barrier, budget):
    llm, rng = open_store(kind, directory, ram=0, disk=budget), random.Random(worker)
    barrier.wait(WAIT)
    for seed in [*range(worker, 40, 4), *(rng.randrange(40) for _ in range(10))]:
        ask(llm, prompt(seed))
    llm.prefix_cache.flush()
    barrier.wait(WAIT)
    for seed in range(40):
        assert ask(llm, prompt(seed)).decoded == 1 or budget < 10**9
    llm.close()


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("budget", [10**9, 900_000])
@pytest.mark.sweep
def test_four_processes_see_each_others_work_within_one_budget(kind, budget, tmp_path):
    barrier = PROCESSES.Barrier(4)
    workers = [
        PROCESSES.Process(target=share_the_work, args=(kind, tmp_path, worker, barrier, budget))
        for worker in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(WAIT)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert_sound(tmp_path)
    distinct = 100 + 3 * 170 + 40 * 34
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size <= budget and (kind == "hybrid" or size < 1.5 * distinct * 1024)


def serve_in_the_child(llm, seed):
    assert ask(llm, prompt(seed)).decoded == 1
    ask(llm, prompt(seed + 1))
    assert llm.prefix_cache.flush()


def warm_and_fork(directory):
    llm = open_store("dense", directory)
    for seed in range(0, 10, 2):
        llm.prefix_cache.warm(prompt(seed))
        child = multiprocessing.get_context("fork").Process(
            target=serve_in_the_child, args=(llm, seed), daemon=True
        )
        child.start()
        child.join(20)
        assert child.exitcode == 0


def test_a_server_may_warm_and_then_fork(tmp_path):
    server = PROCESSES.Process(target=warm_and_fork, args=[tmp_path])
    server.start()
    server.join(WAIT)
    assert server.exitcode == 0
    assert ask(open_store("dense", tmp_path), prompt(9)).decoded == 1
