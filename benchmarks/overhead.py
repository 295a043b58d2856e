"""Our own time, outside llama.cpp. It is lost in a CPU's decodes, but decides the race on a GPU."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import llama_cpp
import numpy as np

import llamaprefix
from benchmarks import report
from benchmarks.contestant import Setup
from benchmarks.script import Script
from llamaprefix.core.tokens import Tokens
from llamaprefix.replay.paper import TokenCache
from llamaprefix.runtime.job import Job
from llamaprefix.testing import tiny_model

_TRIALS = 60
_CHATS, _PROMPT = 10_000, 32_000


def _seconds(work: Callable[..., object], *args: Any) -> float:
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def each_token() -> Iterator[bool]:
    """Both get the same new prompt, so a request's fixed costs are counted in its tokens."""
    settings: dict[str, Any] = {"n_ctx": 1024, "n_threads": 1, "n_threads_batch": 1}
    pair = [
        kind(str(tiny_model()), verbose=False, **settings)
        for kind in (llama_cpp.Llama, llamaprefix.Llama)
    ]
    scripted: dict[str, Any] = {"temperature": 0, "logit_bias": {65: 100}}

    def generate(llm: llama_cpp.Llama, prompt: list[int], count: int) -> None:
        list(itertools.islice(llm.generate(prompt, temp=0), count))

    def stream(llm: llama_cpp.Llama, prompt: list[int], count: int) -> None:
        list(llm.create_completion(prompt, max_tokens=count, stream=True, **scripted))

    rows, worst, rng = [], -math.inf, np.random.default_rng(0)
    for label, call, count in (
        ("`generate`", generate, 256),
        ("a streamed completion", stream, 32),
        ("a streamed completion", stream, 256),
    ):
        trials = []
        for _ in range(_TRIALS):
            prompt = rng.integers(33, 127, 20).tolist()
            trials.append([1e6 * _seconds(call, llm, prompt, count) / count for llm in pair])
        more = median(ours - stock for stock, ours in trials)
        worst = max(worst, more)
        rows.append([label, count, *(round(each) for each in (*np.median(trials, axis=0), more))])
    report.table(
        "Each generated token",
        ["", "Tokens", "stock, µs", "llamaprefix, µs", "Difference, µs"],
        rows,
    )
    yield report.target("The worst difference", worst, 100, unit=" µs")


def planning() -> Iterator[bool]:
    """The prompt is the next turn of a chat that RAM holds, so all of it has to be matched."""
    sizes = (_CHATS, _PROMPT), (10 * _CHATS, _PROMPT), (_CHATS, 10 * _PROMPT)
    plans = [_planner(*size) for size in sizes]
    trials = [[median(_seconds(plan) for _ in range(5)) for plan in plans] for _ in range(_TRIALS)]
    times = dict(zip(sizes, np.median(trials, axis=0).tolist(), strict=True))
    report.table(
        "Planning a request",
        ["Cached conversations", "Prompt tokens", "Plan, report and policy, ms"],
        ([*size, f"{1000 * seconds:.2f}"] for size, seconds in times.items()),
    )
    base, more_chats, longer = times.values()
    yield report.target("The first row", 1000 * base, 1, unit=" ms")
    yield report.target("With ten times the conversations", more_chats / base, 1.25)
    yield report.target("With ten times the prompt", longer / base, 10)


def _planner(chats: int, length: int) -> Callable[[], None]:
    rng, cache = np.random.default_rng(0), TokenCache(10**9, length)

    def tokens(count: int) -> Tokens:
        return rng.integers(50_000, size=count, dtype=np.int32)

    rules = tokens(300)
    for _ in range(chats):
        cache.serve(np.concatenate([rules, tokens(100)]))
    prompt = np.concatenate([rules, tokens(length - len(rules))])
    cache.serve(prompt[:-50])

    def plan() -> None:
        job = Job(tokens=prompt, limit=length - 1, is_prompt=True)
        assert cache.scheduler.preview("", job).ram_tokens == length - 50

    return plan


def tokenizing(setup: Setup) -> None:
    script = Script(setup.model)
    chat = [script.message(("user", "assistant")[n % 2], n, 150) for n in range(220)]
    texts = [script.format(chat[:n]).encode() for n in range(200, 220, 2)]
    pair = {
        "stock": llama_cpp.Llama(str(setup.model), verbose=False),
        "llamaprefix": llamaprefix.Llama(setup.model, verbose=False),
    }
    report.table(
        f"Tokenizing the next turn of a chat of {len(script.render(chat[:200])):,} tokens",
        ["", "ms"],
        (
            [name, f"{1000 * median(_seconds(llm.tokenize, t, False, True) for t in texts):.1f}"]
            for name, llm in pair.items()
        ),
    )
