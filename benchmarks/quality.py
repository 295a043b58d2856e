"""How far reuse moves a real model's predictions from cold, and what preventing it costs."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray
from rich.progress import track

import llamaprefix
from benchmarks import report
from benchmarks.contestant import OURS, Setup
from benchmarks.libraries import Apart
from benchmarks.race import one_by_one, race
from benchmarks.script import Request, Script
from benchmarks.workloads import dropping, interleaved
from llamaprefix.dropin.attributes import raw_context

_SHIFTS, _LIMIT = 50, 500


def cost_of_shift(model: Path) -> None:
    requests = list(dropping(Script(model, natural=True), _SHIFTS + 20, _LIMIT))
    first = next(i for i, request in enumerate(requests) if len(request.messages) < 2 * i + 2)
    settings: dict[str, Any] = {"n_ctx": 1024, "n_threads": os.cpu_count(), "verbose": False}
    cold = llama_cpp.Llama(str(model), **settings)
    reports: list[llamaprefix.Report] = []
    exact = llamaprefix.Llama(model, **settings)
    shifting = llamaprefix.Llama(model, prefix_cache={"shift": True}, **settings)
    shifting = shifting.with_cache(on_report=reports.append)
    _predict(shifting, requests[first - 1])

    scores: dict[str, list[NDArray[Any]]] = {"exact reuse": [], "shifted": []}
    for request in track(
        requests[first : first + _SHIFTS], "Shifts", console=report.notes, transient=True
    ):
        expected = _predict(cold, request)
        exact.prefix_cache.warm(request.prompt[:-40])
        for label, llm in (("exact reuse", exact), ("shifted", shifting)):
            got = _predict(llm, request)
            divergence = (np.exp(expected) * (expected - got)).sum(axis=1)
            scores[label].append(np.stack([divergence, expected.argmax(1) == got.argmax(1)]))
        assert reports[-1].shift_tokens

    rows = []
    for label, parts in scores.items():
        divergence, agrees = np.concatenate(parts, axis=1)
        worst = np.quantile(divergence, 0.95)
        rows.append([label, f"{divergence.mean():.4f}", f"{worst:.4f}", f"{agrees.mean():.1%}"])
    report.table(
        f"The cost of shift, over {_SHIFTS} shifts of one chat",
        ["Against cold", "Mean KL divergence", "95th percentile", "Same top token"],
        rows,
    )


def cost_of_determinism(setup: Setup) -> None:
    turns = interleaved(Script(setup.model), opening=700, turns=3)
    setups = {
        "default": setup,
        "flash_attn=True": replace(setup, flash=True),
        "deterministic=True": replace(setup, flash=True, cache={"deterministic": True}),
    }
    entrants = {label: partial(Apart, OURS, each) for label, each in setups.items()}
    records = race(entrants, one_by_one(replace(turn, timed=True) for turn in turns))
    report.table(
        "The cost of deterministic=True",
        ["", "Cold request, ms", "Returning user, ms"],
        (
            [
                label,
                report.milliseconds(record.seconds[:4]),
                report.milliseconds(record.seconds[4:]),
            ]
            for label, record in records.items()
        ),
    )


def _predict(llm: llama_cpp.Llama, request: Request) -> NDArray[np.float32]:
    """The log-probabilities before each token of the scripted reply."""
    rows = []
    llm.reset()  # type: ignore[no-untyped-call]
    for tokens in (request.prompt, *([token] for token in request.reply[:-1])):
        llm.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(raw_context(llm), -1)
        rows.append(np.ctypeslib.as_array(logits, (llm.n_vocab(),)).copy())
    return llm.logits_to_logprobs(np.stack(rows))
