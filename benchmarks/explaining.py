"""Whether `llamaprefix explain` predicts a real run, on recorded agent runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import llamaprefix
from benchmarks import report
from benchmarks.libraries import counting
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.replay.findings import Findings, Replay
from llamaprefix.replay.log import Logged, read_log
from llamaprefix.serve.settings import Defaults
from llamaprefix.testing import tiny_model

_N_CTX, _CAPACITY = 32_768, 2_000_000


def against_a_real_run(log: Path) -> Iterator[bool]:
    """Every turn is a request. A tiny model's replies are not the recorded ones, so none count."""
    requests = [replace(each, reply="") for each in read_log(log, transcripts=True)]
    predicted, clocked = _explain(requests), _explain(map(_with_clock, enumerate(requests)))
    llm = llamaprefix.Llama(tiny_model(), n_ctx=_N_CTX, flash_attn=True, verbose=False)
    with contextlib.closing(llm), counting() as decoded:
        for request in requests:
            llm.create_chat_completion(request.prompt, tools=request.tools, max_tokens=1)
    real = predicted.prompt_tokens - sum(decoded)
    first = clocked.ranked()[0]
    report.table(
        f"Explaining {len(requests)} requests of {predicted.prompt_tokens:,} prompt tokens",
        ["", "Tokens reused", "First finding"],
        [
            ["a real run", real, ""],
            ["predicted", predicted.cached_tokens, _name(predicted)],
            ["predicted, with a clock", clocked.cached_tokens, _name(clocked)],
        ],
    )
    error = 100 * abs(predicted.cached_tokens / real - 1)
    yield report.target("The prediction's error", error, 1, unit="%")
    yield (first.example.cause, first.example.role) == ("changing_value", "system")


def _explain(requests: Iterable[Logged]) -> Findings:
    replay = Replay(
        Vocabulary.from_file(tiny_model()), _CAPACITY, _N_CTX, Defaults(), lookahead=False
    )
    for request in requests:
        replay.serve(request)
    return replay.findings


def _with_clock(numbered: tuple[int, Logged]) -> Logged:
    (minutes, seconds), request = divmod(7 * numbered[0], 60), numbered[1]
    rules, *rest = request.prompt
    clocked = rules | {"content": f"It is {minutes:02}:{seconds:02}.\n{rules['content']}"}
    return replace(request, prompt=[clocked, *rest])


def _name(findings: Findings) -> str:
    names = (
        f"{f.example.cause} ({f.example.role}), {f.lost_tokens:,} tokens" for f in findings.ranked()
    )
    return next(names, "none")
