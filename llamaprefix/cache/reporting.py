"""Putting a plan into words and numbers for the user."""

from __future__ import annotations

import itertools
import time
import weakref
from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from cachetools import LRUCache

from llamaprefix.cache.evidence import CacheView, OtherPaths
from llamaprefix.core import images
from llamaprefix.core.branch import Handle
from llamaprefix.core.ghosts import Access
from llamaprefix.core.plan import Plan
from llamaprefix.core.tokens import NO_TOKENS, Tokens
from llamaprefix.faults import log_fault
from llamaprefix.insight.causes import Evidence, Reader, diagnose
from llamaprefix.insight.places import Chat
from llamaprefix.report import Reason, Report, with_diagnosis

_TOKENS_BEFORE, _TOKENS_AFTER = 8, 16
_DATED_REQUESTS = 1024


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """What the cache is told about the start of a request, beside its tokens."""

    reuse: bool = True
    is_warm_up: bool = False  # it doesn't count in the statistics
    may_shift: bool = True
    stable: int = 0  # where the next turn of its chat will part from it, if that is known
    breakpoints: tuple[int, ...] = ()  # where its caller says that other prompts will
    retains: bool = False  # its caller says that it will come back


@dataclass(frozen=True)
class Findings:
    """A prompt's report, and what diagnosing it would take."""

    report: Report
    evidence: Evidence

    def for_user(self, chat: Chat, **seconds: float) -> Report:
        report = _in_cells(self.report, self.evidence.prompt)
        report = replace(report, dropped_messages=chat.dropped, **seconds)  # type: ignore[arg-type]
        return with_diagnosis(report, partial(diagnose, self.report, self.evidence, chat))


class Reporter:
    """Writes each prompt's report and keeps the totals. Only the manager's operations call it."""

    def __init__(self, manager: CacheView, reader: Reader, *, has_disk: bool) -> None:
        self.reader = reader
        self.totals: Counter[str] = Counter()
        self._has_disk = has_disk
        self._manager: CacheView = weakref.proxy(manager)
        self._forgot_at: LRUCache[str | None, int] = LRUCache(1024)  # by namespace; None is all
        self._lost_at = self._removals = 0
        self._arrivals: deque[float] = deque(maxlen=_DATED_REQUESTS)

    def preview(self, handle: Handle, plan: Plan, prompt: Prompt) -> Findings:
        """What a request would be told. The eviction policy learns nothing from it."""
        access = self._manager.executor.ram.policy.peek(handle.namespace, plan.demand.tokens)
        return self._findings(handle, plan, prompt, access)

    def note_arrival(self, handle: Handle, plan: Plan, prompt: Prompt) -> Findings:
        """Call it before the plan is applied, which may evict what the prompt parted from."""
        tokens, policy = plan.demand.tokens, self._manager.executor.ram.policy
        try:
            handle.access = policy.access(handle.namespace, tokens, handle.store, prompt.retains)
        except Exception:
            log_fault("learning what to evict")
            handle.access = Access(policy.now)
        handle.prompt_length, handle.new_from = len(tokens), plan.match.length
        self._arrivals.append(time.monotonic())
        return self._findings(handle, plan, prompt, handle.access)

    def note_restored(self, findings: Findings, prompt: Prompt, seconds: float) -> Findings:
        report = replace(findings.report, restore_seconds=seconds)
        if not prompt.is_warm_up:
            told = _in_cells(report, findings.evidence.prompt)
            self.totals["hits" if told.cached_tokens else "misses"] += 1
            self.totals["cached_tokens"] += told.cached_tokens
            self.totals["decoded_tokens"] += told.decoded_tokens
            self.totals["shift_tokens"] += told.shift_tokens
        return Findings(report, findings.evidence)

    def note_forgetting(self, namespace: str | None) -> None:
        """What is missing after this was not evicted, and must not be quoted."""
        self._forgot_at[namespace] = self._manager.executor.ram.policy.now
        self._manager.forgettings += 1

    def seconds_since(self, request: int) -> float | None:
        """None if the request with that number is too far back."""
        later = self._manager.executor.ram.policy.now - request
        is_dated = later < len(self._arrivals)
        return time.monotonic() - self._arrivals[-1 - later] if is_dated else None

    def _findings(self, handle: Handle, plan: Plan, prompt: Prompt, access: Access) -> Findings:
        manager, stored, namespace = self._manager, plan.demand.stored, handle.namespace
        others = OtherPaths(manager, handle)
        if stored.length > plan.match.length:
            others.latest = [np.array(stored.beyond, np.int32)]
        else:
            others.note(plan.match, manager.executor.tree.roots.get(namespace))
        has_ram = manager.executor.ram.budget > 0
        budget = "disk" if self._has_disk else "ram" if has_ram else "pool_tokens"
        once_held = self._once_held(namespace, access)
        evidence = Evidence(
            plan.demand.tokens.copy(),
            others,
            once_held,
            budget,
            self.reader,
            manager.executor.memory.has_cells,
        )
        return Findings(_report(plan, prompt, others.latest, self.reader), evidence)

    def _once_held(self, namespace: str, access: Access) -> int:
        """How much of the prompt an earlier request had left, if evictions have come since."""
        executor = self._manager.executor
        if executor.tree.removals != self._removals:
            self._removals, self._lost_at = executor.tree.removals, executor.ram.policy.now
        forgot_at = max(self._forgot_at.get(each, 0) for each in (namespace, None))
        return access.seen if forgot_at < access.seen_at <= self._lost_at else 0


def _in_cells(report: Report, tokens: Tokens) -> Report:
    """Without the ids that only name an image."""
    if not images.has_any(tokens):
        return report
    ends = itertools.accumulate((report.engine_tokens, report.ram_tokens, report.disk_tokens))
    engine, ram, disk = (images.n_cells(tokens[:end]) for end in ends)
    return replace(
        report,
        prompt_tokens=images.n_cells(tokens),
        matched_tokens=images.n_cells(tokens[: report.matched_tokens]),
        engine_tokens=engine,
        ram_tokens=ram - engine,
        disk_tokens=disk - ram,
    )


def _report(plan: Plan, prompt: Prompt, parted_from: list[Tokens], reader: Reader) -> Report:
    demand = plan.demand
    length = len(demand.tokens)
    matched = plan.matched
    held = min(plan.held, plan.reused)
    parted_from = parted_from[:_TOKENS_AFTER] if 0 < matched < length else []
    other_way = np.concatenate([NO_TOKENS, *parted_from])[:_TOKENS_AFTER]

    if not prompt.reuse:
        reason = Reason.REUSE_OFF
    elif plan.misses_moves:
        reason = Reason.CANNOT_SHIFT
    elif plan.reused < min(matched, demand.limit):
        reason = Reason.NO_CHECKPOINT
    elif demand.limit < min(matched, length - 1):
        reason = Reason.LOGITS_NEEDED
    elif matched == length:
        reason = Reason.HIT
    elif matched == 0:
        reason = Reason.NEW
    else:
        reason = Reason.DIVERGED if len(other_way) else Reason.EXTENDED

    prompt_text = cached_text = ""
    if len(other_way):
        shared = reader.text(demand.tokens[max(0, matched - _TOKENS_BEFORE) : matched])
        prompt_text = shared + reader.text(demand.tokens[matched : matched + _TOKENS_AFTER])
        cached_text = shared + reader.text(other_way)
    return Report(
        prompt_tokens=length,
        matched_tokens=matched,
        reason=reason,
        engine_tokens=min(plan.resident, held),
        ram_tokens=max(0, held - plan.resident),
        disk_tokens=plan.reused - held,
        shift_tokens=sum(move.length for move in plan.moves),
        lookahead_tokens=sum(
            min(s.end, held) - s.start for s in plan.match.spans if s.ahead and s.start < held
        ),
        approximate=bool(plan.moves)
        or any(span.approximate and span.start < held for span in plan.match.spans),
        prompt_text=prompt_text,
        cached_text=cached_text,
        cannot_shift=demand.cannot_shift if plan.misses_moves else "",
    )
