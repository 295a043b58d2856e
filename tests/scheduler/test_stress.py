"""Many threads in a pool that is too small for them."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaprefix.errors import Cancelled
from llamaprefix.scheduler import scheduler
from llamaprefix.testing import KINDS
from tests.support import Recorder, text

THREADS, REQUESTS, ROUNDS = 32, 2000, 4


def one_request(llm, number):
    rng, recorder, cancel = random.Random(number), Recorder(), threading.Event()
    prompt = text(rng.randrange(3), rng.choice([1, 40, 90]))
    for _ in range(rng.randrange(4)):
        prompt += text(rng.randrange(6), rng.choice([5, 30]))
    ending = rng.choices(["finish", "close", "cancel", "raise"], [7, 1, 1, 1])[0]
    steps = iter(range(rng.randrange(4), -1, -1))

    def progress(done, total):
        if ending == "cancel" and not next(steps, 0):
            cancel.set()
        if ending == "raise":
            raise LookupError

    own = llm._derive(
        namespace=rng.choice("aab"), store=rng.random() < 0.9, on_progress=progress, cancel=cancel
    )
    stream = own(prompt, max_tokens=rng.randrange(1, 9), stream=True, seed=1, **recorder.arguments)
    try:
        for _ in stream:
            if ending == "close" and not next(steps, 0):
                stream.close()
    except (Cancelled, LookupError):
        assert ending in ("cancel", "raise")
    assert recorder.tokens[: len(prompt)] in ([], prompt)
    return recorder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_every_answer_is_cold_and_memory_is_flat(load, kind, monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_SECONDS", 0.02)  # so that turns end, on so quick a model
    flash = kind in ("dense", "recurrent")
    cache = {"ram": "400KiB", "parallel": 8}
    llm = load(kind, cache, n_ctx=512, n_batch=48, flash_attn=flash, swa_full=False)
    objects, answered = [], 0
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(ROUNDS):
            numbers = range(first, REQUESTS, ROUNDS)
            for recorder in list(pool.map(lambda n: one_request(llm, n), numbers, timeout=300)):
                if recorder.rows:
                    recorder.assert_cold(llm)
                    answered += 1
            llm.prefix_cache.check()
            gc.collect()
            objects.append(sys.getallocatedblocks())
    stats = llm.prefix_cache.stats()
    assert answered > 0.75 * REQUESTS and stats.evictions and stats.hits
    assert objects[-1] - objects[1] < 2 * REQUESTS / ROUNDS * 2  # under two objects a request
