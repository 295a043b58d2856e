"""Our own time, outside llama.cpp. It is lost in a CPU's decodes, but decides the race on a GPU."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any

import llama_cpp
import numpy as np

import llamaprefix
from benchmarks import report
from benchmarks.contestant import Setup
from benchmarks.script import Script
from llamaprefix.cache.reporting import Prompt
from llamaprefix.core.tokens import Tokens
from llamaprefix.replay.null import TokenCache
from llamaprefix.scheduler.upkeep import preview

_TRIALS = 60
_CHATS, _PROMPT = 10_000, 32_000


def _seconds(work: Callable[..., object], *args: Any) -> float:
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def each_token(setup: Setup) -> None:
    """What one more token of a streamed chat runs, in Python. It is counted, not timed."""
    llm = llamaprefix.Llama(setup.model, verbose=False)
    ways: dict[str, Any] = {"in the loop": None, "with a hook": [lambda _, logits: logits]}
    arguments: dict[str, Any] = {"stream": True, "logit_bias": {llm.token_eos(): -100}}
    rows = []
    for way, hooks in ways.items():
        chat = [Script(setup.model).message("user", 0, 20)]
        stream = llm.create_chat_completion(chat, logits_processor=hooks, **arguments)  # type: ignore[arg-type]
        list(itertools.islice(stream, 10))
        calls = [_calls(partial(next, iter(stream))) for _ in range(31)]
        typical = sorted(calls, key=len)[len(calls) // 2]
        ours = [path for path in typical if path.is_relative_to(Path(llamaprefix.__file__).parent)]
        rows.append([way, len(set(ours)), len(ours), len(set(typical)), len(typical)])
    report.table("One more token", ["", "Our files", "Our calls", "All files", "All calls"], rows)


def _calls(work: Callable[[], object]) -> list[Path]:
    """The file of each Python function that `work` enters or resumes."""
    files: list[str] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            files.append(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return list(map(Path, files))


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
        found = preview(cache.loop.manager, "", prompt, length - 1, Prompt())
        assert found.report.ram_tokens == length - 50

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
