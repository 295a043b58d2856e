"""Putting a plan into words and numbers for the user."""

from __future__ import annotations

import numpy as np

from llamaprefix.core.plan import Plan
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.insight.causes import Evidence, Reader
from llamaprefix.report import Reason, Report
from llamaprefix.runtime.evidence import OtherPaths
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job

_TOKENS_BEFORE, _TOKENS_AFTER = 8, 16


def report_on(
    plan: Plan, job: Job, guard: Guard, namespace: str, reader: Reader
) -> tuple[Report, Evidence]:
    """Call it before the plan is applied."""
    others, executor = OtherPaths(guard, namespace), guard.executor
    if not plan.shift and plan.stored.length > plan.match.length:
        others.latest = [np.array(plan.stored.beyond, np.int32)]
    elif not plan.shift:
        others.note(plan.match, executor.tree.roots.get(namespace))
    budget = "disk" if executor.disk else "ram" if executor.ram.budget else "pool_tokens"
    evidence = Evidence(job.tokens.copy(), others, 0, budget, reader)
    return _report(plan, job, others.latest, reader), evidence


def _report(plan: Plan, job: Job, parted_from: list[Tokens], reader: Reader) -> Report:
    length, shift = len(job.tokens), plan.shift
    matched = plan.reused if shift else max(plan.match.length, plan.stored.length)
    unmoved = shift.start if shift else plan.resume
    held = min(plan.held, unmoved)
    parted_from = parted_from[:_TOKENS_AFTER] if 0 < matched < length else []
    other_way, text = np.concatenate([NO_TOKENS, *parted_from])[:_TOKENS_AFTER], reader.text

    if not job.reuse:
        reason = Reason.REUSE_OFF
    elif job.was_cut and shift is None:
        reason = Reason.CANNOT_SHIFT
    elif plan.reused < min(matched, job.limit):
        reason = Reason.NO_CHECKPOINT
    elif job.limit < min(matched, length - 1):
        reason = Reason.LOGITS_NEEDED
    elif matched == length:
        reason = Reason.HIT
    elif matched == 0:
        reason = Reason.NEW
    else:
        reason = Reason.DIVERGED if len(other_way) else Reason.EXTENDED

    prompt_text = cached_text = ""
    if len(other_way):
        shared = text(job.tokens[max(0, matched - _TOKENS_BEFORE) : matched])
        prompt_text = shared + text(job.tokens[matched : matched + _TOKENS_AFTER])
        cached_text = shared + text(other_way)
    return Report(
        prompt_tokens=length,
        matched_tokens=matched,
        reason=reason,
        engine_tokens=min(plan.resident, held),
        ram_tokens=max(0, held - plan.resident),
        disk_tokens=unmoved - held,
        shift_tokens=plan.reused - unmoved,
        approximate=shift is not None
        or any(span.approximate and span.start < held for span in plan.match.spans),
        prompt_text=prompt_text,
        cached_text=cached_text,
    )
