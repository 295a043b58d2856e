"""Time and memory on a real model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import llama_cpp

from benchmarks import report
from benchmarks.contestants import FLOOR, OURS, RAM_CACHE, STOCK, Result
from benchmarks.race import race
from benchmarks.workloads import Request, Script, interleaved, least_decoded


def against_peers(
    title: str, model: Path, requests: list[Request], *, reuse: bool
) -> Iterator[bool]:
    names = (STOCK, RAM_CACHE, FLOOR, OURS)
    results = race(model, {name: (name, {}) for name in names}, requests)
    timed = {name: _timed(requests, results[name]) for name in names}
    decoded = {name: sum(result.decoded for result in results[name]) for name in names}
    peak = {name: results[name][-1].peak_bytes for name in names}
    report.table(
        title,
        ["", "Tokens decoded", "First token, ms", "Request, ms", "Total, s", "Peak memory, MB"],
        (
            [
                name,
                decoded[name],
                report.milliseconds([result.first_token for result in timed[name]]),
                report.milliseconds([result.seconds for result in timed[name]]),
                f"{sum(result.seconds for result in timed[name]):.1f}",
                "" if name == FLOOR else peak[name] // 10**6,
            ]
            for name in names
        ),
    )
    least = least_decoded(requests)
    state = least * token_bytes(model)
    yield report.target(
        f"Tokens decoded, against the minimum of {least:,}", decoded[OURS] / least, 1.01
    )
    peer, most = (FLOOR, 1.10) if reuse else (STOCK, 1.03)
    yield report.target(
        f"Request time, against {peer}", paired_ratio(timed[OURS], timed[peer]), most
    )
    yield report.target(
        f"Peak memory above stock's, against {state // 10**6} MB of distinct state",
        (peak[OURS] - peak[STOCK]) / state,
        1.2,
    )


def cost_of_determinism(model: Path) -> None:
    requests = list(interleaved(Script(model), opening=700, turns=3))
    settings = {
        "default": {},
        "flash_attn=True": {"flash_attn": True},
        "deterministic=True": {"prefix_cache": {"deterministic": True}},
    }
    results = race(model, {label: (OURS, each) for label, each in settings.items()}, requests)  # type: ignore[misc]
    report.table(
        "The cost of deterministic=True",
        ["", "Cold request, ms", "Returning user, ms"],
        (
            [
                label,
                *(report.milliseconds([r.seconds for r in part]) for part in (each[:4], each[4:])),
            ]
            for label, each in results.items()
        ),
    )


def _timed(requests: list[Request], results: list[Result]) -> list[Result]:
    return [result for request, result in zip(requests, results, strict=True) if request.timed]


def paired_ratio(ours: list[Result], theirs: list[Result]) -> float:
    """The median over pairs that ran moments apart, which cancels the machine's slow spells."""
    return median(a.seconds / b.seconds for a, b in zip(ours, theirs, strict=True))


def token_bytes(model: Path) -> int:
    llm = llama_cpp.Llama(str(model), verbose=False)
    llm.eval([0] * 100)
    return int(llama_cpp.llama_state_seq_get_size(llm.ctx, 0)) // 100
