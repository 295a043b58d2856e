"""Giving a job a branch that holds as much of its tokens as any tier has."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import replace

from cachetools import LRUCache

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.core.plan import ALONE, Company, Demand, Plan
from llamaprefix.core.planner import Planner, sparse_checkpoints
from llamaprefix.core.turns import Visit
from llamaprefix.insight.causes import Reader
from llamaprefix.report import Report
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.reporting import report_on

LEAST_SHARED = 16  # prompts that share less, such as a template's opening, get no checkpoint
_DATED_REQUESTS = 1024


def can_go_on(executor: Executor, cursor: Cursor, job: Job, reserved: int = 0) -> bool:
    """Whether the job can decode where it is, with no plan. This is every generated token."""
    branch = cursor.resident()
    return (
        branch is not None
        and job.position == branch.length == executor.engine.end(branch.seq)
        and not (job.admissions == 0 and job.limit > job.position and branch.tip.children)
        and executor.held.has_room(branch, job.remaining + reserved)
    )


class Admitter:
    def __init__(self, guard: Guard, n_ctx: int, reader: Reader) -> None:
        self.totals: Counter[str] = Counter()
        self._guard = guard
        self._n_ctx = n_ctx
        self.reader = reader
        self._forgot_at: LRUCache[str | None, int] = LRUCache(1024)  # by namespace; None is all
        self._lost_at = self._removals = 0
        self._arrivals: deque[float] = deque(maxlen=_DATED_REQUESTS)

    def preview(self, executor: Executor, namespace: str, job: Job) -> None:
        """Give `job` the report that it would get now."""
        began, plan = time.perf_counter(), self._plan(executor, Cursor(namespace), job)
        job.report = self._report(plan, namespace, job, began)
        visit = executor.ram.policy.peek(namespace, job.tokens)
        self._note_eviction(executor, namespace, job, visit)

    def note_forgetting(self, namespace: str | None) -> None:
        """What is missing after this was not evicted, and must not be quoted."""
        with self._guard.lock:
            self._forgot_at[namespace] = self._guard.executor.ram.policy.now
            self._guard.forgettings += 1

    def seconds_since(self, request: int) -> float | None:
        """None if the request with that number is too far back."""
        later = self._guard.executor.ram.policy.now - request
        is_dated = later < len(self._arrivals)
        return time.monotonic() - self._arrivals[-1 - later] if is_dated else None

    def park(self, executor: Executor, cursor: Cursor) -> None:
        self._guard.notice_tampering()
        if (branch := cursor.resident()) is not None:
            executor.park(branch)

    def place(self, executor: Executor, cursor: Cursor, job: Job, company: Company = ALONE) -> bool:
        """Whether the job can now decode: where it was, or once it has been admitted."""
        return can_go_on(executor, cursor, job, company.cells) or self._admit(
            executor, cursor, job, company
        )

    def _plan(self, executor: Executor, cursor: Cursor, job: Job, company: Company = ALONE) -> Plan:
        held, chats, persister = executor.held, self._guard.chats, self._guard.persister
        self._guard.notice_tampering()

        limit = max(job.limit, min(job.position, len(job.tokens) - 1))
        demand = Demand(job.tokens, limit, company=company)
        if chats is not None and job.awaits_report and job.is_request:
            exact = held.tree.match(cursor.namespace, job.tokens).length
            lineage = chats.lineage(cursor.namespace, job.tokens, job.limit, exact)
            cursor.keys, job.was_cut = lineage.keys, lineage.cutout is not None
            if held.pool.can_shift and cursor.store:
                demand = replace(demand, cutout=lineage.cutout)
        planner = Planner(held, executor.ram.policy, executor.ram.budget)
        plan = planner.plan(cursor, demand)
        if persister is None or job.admissions or plan.reused >= demand.limit or plan.shift:
            return plan
        stored = persister.find(cursor.namespace, job.tokens, plan.reused)
        if stored.length <= plan.reused:
            return plan
        return planner.plan(cursor, replace(demand, stored=stored))

    def _report(self, plan: Plan, namespace: str, job: Job, began: float) -> Report:
        report, job.evidence = report_on(plan, job, self._guard, namespace, self.reader)
        return replace(report, plan_seconds=time.perf_counter() - began)

    def _admit(self, executor: Executor, cursor: Cursor, job: Job, company: Company) -> bool:
        """Returns False, having changed nothing, if one of `company` would have to make way."""
        began, plan = time.perf_counter(), self._plan(executor, cursor, job, company)
        if plan.displaces(company):
            return False
        report = self._report(plan, cursor.namespace, job, began) if job.awaits_report else None
        started = time.perf_counter()
        if report is not None:
            cursor.visit = executor.ram.policy.visit(cursor.namespace, job.tokens, cursor.store)
            self._arrivals.append(time.monotonic())
            self._note_eviction(executor, cursor.namespace, job, cursor.visit)
            cursor.prompt_length = len(job.tokens)
        was_parked = cursor.resident() is None
        branch = executor.apply(plan, cursor)
        if not cursor.store and not branch.tip.private:
            self._guard.discard_private(cursor)
        cursor.tip = branch.tip
        if was_parked and branch.length == job.position > cursor.prompt_length:
            executor.reopen(branch)
        is_long = job.admissions == 0 and len(job.tokens) - job.position >= LEAST_SHARED
        if report is not None or is_long:
            parting = report.matched_tokens if report else plan.match.length
            self._place_checkpoints(executor, branch, job, parting, store=cursor.store)
        cursor.lost_work |= was_parked and branch.length < min(job.position, job.limit)
        job.position = branch.length
        job.admissions += 1
        if report is not None:
            job.report = replace(report, restore_seconds=time.perf_counter() - started)
            if job.is_request:
                self.totals["hits" if report.cached_tokens else "misses"] += 1
                self.totals["cached_tokens"] += report.cached_tokens
                self.totals["decoded_tokens"] += report.decoded_tokens
        return True

    def _note_eviction(self, executor: Executor, namespace: str, job: Job, visit: Visit) -> None:
        if executor.tree.removals != self._removals:
            self._removals, self._lost_at = executor.tree.removals, executor.ram.policy.now
        forgot_at = max(self._forgot_at.get(each, 0) for each in (namespace, None))
        if job.evidence is not None and forgot_at < visit.seen_at <= self._lost_at:
            job.evidence = replace(job.evidence, once_held=visit.seen)

    def _place_checkpoints(
        self, executor: Executor, branch: Branch, job: Job, parting: int, *, store: bool
    ) -> None:
        if not (
            executor.memory.needs_checkpoints and store and (executor.ram.budget or executor.disk)
        ):
            return
        length = len(job.tokens)
        job.stops = dict.fromkeys(sparse_checkpoints(branch.length, length, self._n_ctx), True)
        job.stops |= {job.stable: False, length - 1: False}
        if branch.length + LEAST_SHARED <= parting < length:
            job.stops[parting] = False
        elif branch.length == parting >= LEAST_SHARED:
            executor.checkpoint(branch)
