"""Tokens decoded where time would say nothing more: on tiny models of every kind."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.contestant import OURS, STOCK, Setup
from benchmarks.libraries import Library
from benchmarks.script import REPLY_TOKENS, Request, Script, least_decoded
from benchmarks.workloads import dropping, interleaved
from llamaprefix.testing import KINDS, tiny_model

_N_CTX = 2048


def every_kind() -> Iterator[bool]:
    rows = {}
    for kind in (*KINDS, "qwen3", "lfm2", "qwen35"):
        model = tiny_model(kind)
        requests = list(interleaved(Script(model), rules=400, opening=200, turns=8))
        stock, ours = (_decoded(name, model, requests) for name in (STOCK, OURS))
        rows[kind] = least_decoded(requests), stock, ours
    report.table(
        "Interleaved chats on each kind of model",
        ["Tokens decoded", "minimum", STOCK, OURS],
        ([kind, *counts] for kind, counts in rows.items()),
    )
    worst = max(ours / least for least, _, ours in rows.values())
    yield report.target("The worst kind, against the minimum", worst, 1.15)


def full_context() -> Iterator[bool]:
    model = tiny_model()
    script = Script(model)
    whole = list(dropping(script, 60, limit=10**9))
    cut = list(dropping(script, 60, limit=_N_CTX - REPLY_TOKENS))
    new = len(whole[-1].evaluated)
    stock = _decoded(STOCK, model, cut)
    shift = _decoded(OURS, model, cut, shift=True)
    trim, both = (_decoded(OURS, model, whole, overflow="trim", shift=on) for on in (False, True))
    report.table(
        "A 60-turn chat that outgrows the context",
        ["", "Tokens decoded"],
        [
            ["new tokens", new],
            ["stock; the app drops the oldest turn", stock],
            ["`shift=True`; the app drops the oldest turn", shift],
            ['`overflow="trim"`', trim],
            ['`overflow="trim"` and `shift=True`', both],
        ],
    )
    yield report.target("Shift, against the new tokens", shift / new, 1.1)
    yield report.target("Trim, against stock", trim / stock, 0.25)


def _decoded(name: str, model: Path, requests: list[Request], **cache: Any) -> int:
    library = Library(name, Setup(model=model, n_ctx=_N_CTX, threads=1, cache=cache))
    return sum(library.serve([request]).decoded for request in requests)
