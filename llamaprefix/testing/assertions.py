"""Assertions about what a block of code makes the model do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as StockLlama

from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.llama import Llama, model_of
from llamaprefix.engine.protocol import Logits
from llamaprefix.errors import ConfigError
from llamaprefix.model.model import Model
from llamaprefix.report import Report


@dataclass(eq=False)
class _Observer:
    keeps_logits: bool
    reports: list[Report] = field(default_factory=list)
    samples: list[tuple[Tokens, Logits, Report | None]] = field(default_factory=list)

    def on_report(self, report: Report) -> None:
        self.reports.append(report)

    def on_sample(self, tokens: Tokens, logits: Logits, report: Report | None) -> None:
        if self.keeps_logits:
            self.samples.append((tokens.copy(), logits.copy(), report))


@contextlib.contextmanager
def assert_decodes_at_most(
    llm: Llama, tokens: int, *, prompts_only: bool = False
) -> Iterator[None]:
    """Count what reaches `llama_decode` in the block: prompts and replies, from any thread.

    With `prompts_only`, replies, drafts and lookahead don't count.
    """
    __tracebackhide__ = True
    model = _cached_model(llm)
    engine, totals = model.manager.engine, model.manager.reporter.totals

    def count() -> int:
        return totals["prefilled_tokens"] if prompts_only else engine.decoded

    before = count()
    with _watching(model, _Observer(keeps_logits=False)) as observer:
        yield
    if (decoded := count() - before) == 0 < tokens:
        raise AssertionError("Nothing was decoded in the block. Read its stream, or expect 0.")
    if decoded > tokens:
        headline = f"{decoded:,} tokens were decoded, but at most {tokens:,} should have been."
        if observer.reports and (rest := decoded - sum(r.decoded_tokens for r in observer.reports)):
            headline += (
                f" {'Warming' if prompts_only else 'Replies and warming'} took {rest:,} of them."
            )
            headline += "" if prompts_only else " prompts_only=True leaves replies out."
        raise AssertionError(_with_reports(headline, observer.reports))


@contextlib.contextmanager
def assert_equals_cold(llm: Llama, *, tolerance: float = 0.01) -> Iterator[None]:
    """Compare the logits behind each token sampled in the block with a new stock `Llama`'s."""
    __tracebackhide__ = True
    with _watching(_cached_model(llm), _Observer(keeps_logits=True)) as observer:
        yield
    if not observer.samples:
        raise AssertionError("No token was sampled in the block, so there is nothing to compare.")
    with contextlib.closing(_stock_twin(llm)) as cold:
        for tokens, logits, report in sorted(observer.samples, key=lambda s: s[0].tobytes()):
            error = _error(cold, tokens, logits, tolerance)
            if not error <= tolerance:
                headline = (
                    f"After {len(tokens):,} tokens the logits differ from cold by {error:.3g}, "
                    f"and the tolerance is {tolerance:g}."
                )
                raise AssertionError(_with_reports(headline, [report] if report else []))


def _cached_model(llm: Llama) -> Model:
    if (model := model_of(llm)) is None:
        raise ConfigError("the assertion needs a llamaprefix.Llama with its cache on")
    return model


@contextlib.contextmanager
def _watching(model: Model, observer: _Observer) -> Iterator[_Observer]:
    model.observers.append(observer)
    try:
        yield observer
    finally:
        model.observers.remove(observer)


def _with_reports(headline: str, reports: list[Report]) -> str:
    told = (f"Request {n}: {each}\n  {each.diagnose()}" for n, each in enumerate(reports, 1))
    return "\n".join([headline, *told])


def _stock_twin(llm: Llama) -> StockLlama:
    settings = StockLlama.__getstate__(llm)  # type: ignore[no-untyped-call]
    return StockLlama(**settings | {"logits_all": False, "draft_model": None, "verbose": False})


def _error(cold: StockLlama, tokens: Tokens, logits: Logits, tolerance: float) -> float:
    """Stock rounds a token in a batch otherwise than one alone, and either result is right."""
    error = float(np.abs(logits - _cold_logits(cold, tokens)).max())
    for batch in (tokens, tokens[:-1]):
        if error > tolerance:
            cold.reset()  # type: ignore[no-untyped-call]
            cold.eval(batch.tolist())
            error = min(error, float(np.abs(logits - _cold_logits(cold, tokens)).max()))
    return error


def _cold_logits(cold: StockLlama, tokens: Tokens) -> Logits:
    """Stock goes on from its last tokens only if all of them come first in these."""
    if not np.array_equal(cold.input_ids[: cold.n_tokens], tokens[: cold.n_tokens]):
        cold.reset()  # type: ignore[no-untyped-call]
    if cold.n_tokens < len(tokens):
        cold.eval(tokens[cold.n_tokens :].tolist())
    return np.ctypeslib.as_array(api.llama_get_logits_ith(cold.ctx, -1), (cold.n_vocab(),))
