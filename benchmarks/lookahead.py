"""What lookahead gains after a pause, and what it costs a request that interrupts it."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

from llama_cpp import Llama as StockLlama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

import llamaprefix
from benchmarks import report
from benchmarks.contestant import Setup
from benchmarks.script import QUESTION_TOKENS, Script

_ANSWER, _THOUGHT, _TURNS = 300, 30, 6
_STRIPS_THOUGHTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def _load(setup: Setup, cache: Any, n_ctx: int, *, thinks: bool) -> Any:
    handler = Jinja2ChatFormatter(_STRIPS_THOUGHTS, "<|im_end|>", "").to_chat_handler()
    settings: Any = {"n_threads": setup.threads, "n_threads_batch": setup.threads, "verbose": False}
    settings |= {"n_ctx": n_ctx, "chat_handler": handler if thinks else None}
    if cache is None:
        return StockLlama(str(setup.model), **settings)
    return llamaprefix.Llama(setup.model, prefix_cache=cache, **settings)


def _turn(llm: Any, chat: list[Any], reply: list[int]) -> tuple[float, float]:
    """The seconds to the first token and to the last, of a reply that is scripted."""
    script = iter(reply)

    def force(_: Any, logits: Any) -> Any:
        logits[next(script)] = 1e9
        return logits

    started = time.perf_counter()
    arguments = {"max_tokens": len(reply), "temperature": 0, "logits_processor": [force]}
    times = [
        time.perf_counter() - started
        for _ in llm.create_chat_completion(chat, stream=True, **arguments)
    ]
    return times[0], times[-1]


def wait_for_lookahead(llm: llamaprefix.Llama) -> None:
    lookahead = llm._prefix_frames.backend.model.lookahead
    while lookahead is not None and not lookahead.is_done:
        time.sleep(0.02)


def _reply(script: Script, seed: object, answer: int, thought: int = 0) -> tuple[Any, list[int]]:
    message = script.message("assistant", seed, answer)
    if thought:
        thinking = script.message("assistant", (seed, "thought"), thought)["content"]
        message["content"] = f"{thinking}</think>{message['content']}"
    return message, script.tokenize(message["content"])


def after_thinking(setup: Setup) -> Iterator[bool]:
    """With one chat, stock holds the best prefix that there is, so it is the floor."""
    script, chat, rows = Script(setup.model), list[Any](), []
    floor, ours = (_load(setup, c, 4096, thinks=True) for c in (None, {"lookahead": True}))
    for turn in range(_TURNS):
        chat.append(script.message("user", turn, QUESTION_TOKENS))
        message, reply = _reply(script, (turn, "answer"), _ANSWER, _THOUGHT)
        rows.append([_turn(llm, chat, reply)[0] for llm in (floor, ours)])
        chat.append(message)
        wait_for_lookahead(ours)
    theirs, after = zip(*rows[1:], strict=True)
    report.table(
        "The first token, when the template strips thoughts",
        ["", "ms"],
        [["floor", report.milliseconds(theirs)], ["`lookahead=True`", report.milliseconds(after)]],
    )
    ratios = [b / a for a, b in rows[1:]]
    yield report.target("Against the floor", median(ratios), 0.25, ratios)


def when_trim_cuts(setup: Setup) -> Iterator[bool]:
    script, rows, ratio = Script(setup.model), [], 0.0
    for lookahead in (False, True):
        llm = _load(setup, {"overflow": "trim", "lookahead": lookahead}, 768, thinks=False)
        reports: list[llamaprefix.Report] = []
        watched, chat = llm.with_cache(on_report=reports.append), list[Any]()
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(30):
            chat.append(script.message("user", turn, QUESTION_TOKENS))
            message, reply = _reply(script, (turn, "answer"), 24)
            _, took = _turn(watched, chat, reply)
            if turn:
                seconds[reports[-1].dropped_messages != reports[-2].dropped_messages].append(took)
            chat.append(message)
            wait_for_lookahead(llm)
        ordinary, cutting = (median(each) for each in seconds.values())
        rows.append([f"`lookahead={lookahead}`", round(1000 * ordinary), round(1000 * cutting)])
        ratio = cutting / ordinary
    report.table("A chat that is trimmed", ["", "An ordinary turn, ms", "One that cuts, ms"], rows)
    yield report.target("A turn that cuts, against an ordinary one", ratio, 1.2)


def when_interrupted(setup: Setup) -> Iterator[bool]:
    script, rng = Script(setup.model), random.Random(0)
    without, llm = (_load(setup, {"lookahead": on}, 2048, thinks=True) for on in (False, True))
    lookahead, more = llm._prefix_frames.backend.model.lookahead, []
    for trial in range(11):
        chat = [script.message("user", trial, QUESTION_TOKENS)]
        _, reply = _reply(script, trial, 150, thought=5)
        newcomer, pause = [script.message("user", (trial, "other"), 20)], rng.uniform(0.1, 0.4)
        waits = []
        for each in (without, llm):
            _turn(each, chat, reply)
            time.sleep(pause)
            assert each is without or not lookahead.is_done
            waits.append(_turn(each.with_cache(store=False), newcomer, [100])[0])
            each.prefix_cache.clear()
        more.append(1000 * (waits[1] - waits[0]))
    print(f"\n- A request during lookahead waits {median(more):.0f} ms more, as the median")
    yield report.target("At worst", max(more), 100, unit=" ms")


def everything(setup: Setup) -> Iterator[bool]:
    for part in (after_thinking, when_trim_cuts, when_interrupted):
        yield from part(setup)
