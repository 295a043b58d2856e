"""Tokens decoded where time would say nothing more: on tiny models of every kind."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import report
from benchmarks.contestants import OURS, STOCK, count_decoded
from benchmarks.workloads import REPLY_TOKENS, Script, dropping, interleaved, least_decoded
from llamaprefix.testing import KINDS, tiny_model

_N_CTX = 2048


def every_kind() -> Iterator[bool]:
    rows = {}
    for kind in (*KINDS, "qwen3", "lfm2", "qwen35"):
        model = tiny_model(kind)
        requests = list(interleaved(Script(model), rules=400, opening=200, turns=8))
        stock, ours = (sum(count_decoded(name, model, requests)) for name in (STOCK, OURS))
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
    stock = sum(count_decoded(STOCK, model, cut))
    shift = sum(count_decoded(OURS, model, cut, prefix_cache={"shift": True}))
    trim, both = (
        sum(count_decoded(OURS, model, whole, prefix_cache={"overflow": "trim", "shift": on}))
        for on in (False, True)
    )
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
