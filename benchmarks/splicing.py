"""Reuse after an edit, on recorded agent runs: what it saves, and how far it is from cold."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamaprefix
from benchmarks import report
from benchmarks.contestant import LLAMA_SERVER, OUR_SERVER, Setup
from benchmarks.edited import EDITS, Chat, Edit, calls_only, pruned, recorded, results_in
from benchmarks.race import apart, one_by_one, race, token_bytes
from benchmarks.script import Request, Script, least_decoded
from benchmarks.servers import Server
from llamaprefix.testing import smollm2

_RACED_STEPS, _RUNS, _IN_A_ROW, _REPLY_TOKENS = 7, 3, 30, 80
_RULES_CHARACTERS = 1600
_MOST_DIVERGENCE = {"a clock": 0.01, "pruned results": 0.05}

_Case = tuple[list[Chat], Chat]  # the requests in turn, and what was recorded after the last


def against_llama_server(setup: Setup, log: Path, program: Path | None) -> Iterator[bool]:
    """Every reply is one word over and over, so that all contestants get the same prompts.

    An agent doesn't pause, so lookahead is off. It would only decode each prompt off the clock.
    """
    setup = replace(setup, n_ctx=8192, shift=True)
    run, size = calls_only(recorded(log), _RACED_STEPS + 2, 1000), token_bytes(setup.model)
    ours_alone = replace(setup, options=("--no-lookahead",))
    entrants = {OUR_SERVER: partial(Server, OUR_SERVER, None, ours_alone, size)}
    if program is not None:
        entrants[LLAMA_SERVER] = partial(Server, LLAMA_SERVER, program, setup, size)
    script = Script(setup.model)
    new = least_decoded(_steps(script, run, lambda chat, _: chat))
    for name, edit in EDITS.items():
        requests = _steps(script, run, edit)
        records = race(entrants, one_by_one(requests))
        report.table(
            f"Agent runs with {name}",
            ["", "Tokens decoded", "First token, ms"],
            [
                ["new text", new, ""],
                ["an exact cache", exact := least_decoded(requests), ""],
                *([n, r.decoded, report.milliseconds(r.first_tokens)] for n, r in records.items()),
            ],
        )
        ours = records[OUR_SERVER]
        share = (ours.decoded - new) / (exact - new)
        yield report.target("Beyond the new text, against an exact cache", share, 0.1)
        if LLAMA_SERVER in records:
            pairs = zip(ours.first_tokens, records[LLAMA_SERVER].first_tokens, strict=True)
            ratios = [one / other for one, other in pairs]
            yield report.target(
                "The first token, against llama-server", median(ratios), 0.2, ratios
            )


def _steps(script: Script, run: Chat, edit: Edit) -> list[Request]:
    """A request after each tool result from the second on. The first is cold for everyone."""
    chat, requests = run[: results_in(run)[1]], list[Request]()
    for number, at in enumerate(results_in(run)[1:]):
        chat.append(run[at])
        requests.append(script.answer(seen := edit(list(chat), number), number, timed=number > 0))
        chat.append(seen[-1])
    return requests


def against_cold(log: Path) -> Iterator[bool]:
    """What was recorded next is predicted after one edit of several runs, and after many of one."""
    model = apart(smollm2, "360M")
    script, rows = Script(model), []
    settings: dict[str, Any] = {"n_ctx": 8192, "n_threads": os.cpu_count(), "verbose": False}
    with contextlib.closing(
        llamaprefix.Llama(model, prefix_cache={"shift": True}, **settings)
    ) as llm:
        for name, how_many, cases, bound in _trials(log):
            scores = [_compare(llm, script, *case) for case in cases]
            divergence, agrees = np.concatenate(scores, axis=1)
            rows.append(
                [name, how_many, len(agrees), f"{divergence.mean():.4f}", f"{agrees.mean():.1%}"]
            )
            if bound is not None:
                what = f"Mean KL divergence with {name}, {how_many}"
                yield report.target(what, divergence.mean(), bound, unit="")
    columns = ["Edit", "How many", "Tokens predicted", "Mean KL divergence", "Same top token"]
    report.table("Moved state against cold, on SmolLM2-360M", columns, rows)


def _trials(log: Path) -> Iterator[tuple[str, str, list[_Case], float | None]]:
    """An edit's name, how many are made, the cases, and the bound on their divergence."""
    chats = map(_with_short_rules, recorded(log))
    runs = [calls_only(chats, 4, 500) for _ in range(_RUNS)]
    long = calls_only(map(_with_short_rules, recorded(log)), _IN_A_ROW + 4, 140)

    def case(run: Chat, edit: Edit, steps: Iterable[int]) -> _Case:
        ends = [results_in(run)[step] + 1 for step in steps]
        return [edit(run[:end], n) for n, end in enumerate(ends)], run[ends[-1] :]

    for name, edit in EDITS.items():
        bound = _MOST_DIVERGENCE[name]
        yield name, "one", [case(run, edit, [1, 2]) for run in runs], bound
        yield name, f"{_IN_A_ROW} in a row", [case(long, edit, range(1, _IN_A_ROW + 2))], bound
    for first, how in ((_IN_A_ROW, "at once"), (_IN_A_ROW + 1, "at once, with no new message")):
        at_once = case(long, lambda chat, n: pruned(chat) if n else chat, [first, _IN_A_ROW + 1])
        yield "pruned results", f"{_IN_A_ROW} {how}", [at_once], None


def _compare(llm: llamaprefix.Llama, script: Script, chats: list[Chat], rest: Chat) -> NDArray[Any]:
    """For each token of the reply: the divergence, and whether the top token is the same."""
    cache = llm.prefix_cache
    assert cache is not None
    cache.clear()  # or an earlier case of the same run would be a source too
    *earlier, last = map(script.render, chats)
    for prompt in earlier:
        llm.create_completion(prompt, max_tokens=1)
    assert cache.lookup(last).shift_tokens
    reply = script.tokenize("\n".join(message["content"] for message in rest))[:_REPLY_TOKENS]
    got = _predictions(llm, last, reply)
    cache.clear()
    cold = _predictions(llm, last, reply)
    return np.stack([(np.exp(cold) * (cold - got)).sum(axis=1), cold.argmax(1) == got.argmax(1)])


def _with_short_rules(chat: Chat) -> Chat:
    """So that the run takes minutes on a small CPU."""
    return [chat[0] | {"content": chat[0]["content"][:_RULES_CHARACTERS]}, *chat[1:]]


def _predictions(llm: llamaprefix.Llama, prompt: list[int], reply: list[int]) -> NDArray[Any]:
    """The log-probabilities before each token of the reply."""
    rows: list[NDArray[Any]] = []

    def follow(_: object, logits: NDArray[Any]) -> NDArray[Any]:
        rows.append(logits.copy())
        logits[reply[len(rows) - 1]] = np.inf
        return logits

    processors: Any = [follow]
    llm.create_completion(prompt, max_tokens=len(reply), temperature=0, logits_processor=processors)
    return llm.logits_to_logprobs(np.stack(rows))
