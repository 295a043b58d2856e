"""The one operation: make a list of tokens resident, decode what is missing, return the logits.

Between two steps a request holds no lock. If its branch was moved out meanwhile, the next step
plans again and brings it back.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.core.plan import Demand, Plan
from llamaprefix.core.planner import Planner, sparse_checkpoints
from llamaprefix.core.tokens import Tokens
from llamaprefix.core.turns import TurnCounter
from llamaprefix.errors import PinError, StateError
from llamaprefix.report import Report
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.explain import explain
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.pins import Hold

log = logging.getLogger("llamaprefix")

_LEAST_SHARED = 16  # prompts that share less, such as a template's opening, get no checkpoint
_RESTORE_TRIES = 3


class Scheduler:
    def __init__(self, guard: Guard, n_ctx: int, text: Callable[[Tokens], str]) -> None:
        self.guard = guard
        self.n_ctx = n_ctx
        self.totals: Counter[str] = Counter()
        self.epoch = 0  # counts calls of clear(), after which no earlier logits can be trusted
        self._text = text
        self._turns = TurnCounter()

    def evaluate(self, cursor: Cursor, job: Job) -> None:
        """Run `job` to its end, one batch at a time."""
        cursor.finished = False
        if job.is_prompt:
            self.guard.start_writer()
        if job.is_prompt and job.is_request:
            self._mend_pins()
        failures = 0
        while True:
            try:
                self.guard.run(lambda executor: self._advance(executor, cursor, job))
            except StateError as error:
                log.warning("%s; decoding it again", error)
                failures += 1
                if failures > _RESTORE_TRIES:
                    raise
                if failures == _RESTORE_TRIES:
                    job.limit = job.position = 0
                continue
            if job.on_progress is not None:
                job.on_progress(job.position, len(job.tokens))
            if job.position == len(job.tokens):
                break
        if job.report is not None:
            job.report = replace(job.report, decode_seconds=job.decode_seconds)

    def preview(self, namespace: str, job: Job) -> Report:
        """The report that `job` would get now."""
        cursor = Cursor(namespace)
        _, report = self.guard.run(lambda ex: self._plan(ex, cursor, job), reclaim=False)
        assert report is not None
        return report

    def rewind(self, cursor: Cursor, length: int) -> None:
        """Take back the tokens of a rejected draft, which are not worth saving."""

        def take_back(executor: Executor) -> None:
            branch = cursor.resident()
            if branch and length < branch.length == executor.engine.end(branch.seq):
                executor.rewind(branch, length)
                cursor.tip = branch.tip

        self.guard.run(take_back)

    def warm(self, namespace: str, job: Job, hold: Hold | None = None) -> None:
        """Evaluate `job` for no request, and leave it to `hold` if there is one."""
        cursor = Cursor(namespace)
        try:
            self.evaluate(cursor, job)
            assert cursor.tip is not None
            cursor.tip.warmed = True
            if hold is not None:
                self.with_branch(cursor, job.tokens, hold.keep)
        finally:
            self.guard.finish(cursor)

    def with_branch(
        self, cursor: Cursor, tokens: Tokens, work: Callable[[Executor, Branch], object]
    ) -> None:
        """Do `work` on a branch that holds exactly `tokens`."""
        with self.guard.lock:
            self.evaluate(cursor, Job(tokens=tokens, limit=len(tokens), is_request=False))
            branch = cursor.resident()
            assert branch is not None
            self.guard.run(lambda executor: work(executor, branch))

    def _mend_pins(self) -> None:
        with self.guard.lock:
            for hold in self.guard.run(self.guard.pins.lost):
                self._mend(hold)

    def _mend(self, hold: Hold) -> None:
        job = Job(tokens=hold.tokens, limit=len(hold.tokens), is_request=False)
        try:
            self.warm(hold.namespace, job, hold)
        except PinError as error:
            log.warning("a pin that was lost is released: %s", error)
            self.guard.run(lambda ex: self.guard.pins.release(ex, lambda other: other is hold))

    def _advance(self, executor: Executor, cursor: Cursor, job: Job) -> None:
        branch = cursor.resident()
        if branch is None or not self._can_go_on(executor, branch, job):
            branch = self._admit(executor, cursor, job)
        # A job that was pushed out keeps the lock to its end, or two could undo each other forever.
        while job.position < len(job.tokens):
            self._decode(executor, branch, cursor, job)
            if job.admissions < 2:
                break

    def _can_go_on(self, executor: Executor, branch: Branch, job: Job) -> bool:
        """Whether the job can decode where it is, with no plan. This is every generated token."""
        may_reuse_more = job.admissions == 0 and job.limit > job.position and branch.tip.children
        return (
            job.position == branch.length == executor.engine.end(branch.seq)
            and not may_reuse_more
            and executor.held.has_room(branch, len(job.tokens) - job.position)
        )

    def _plan(self, executor: Executor, cursor: Cursor, job: Job) -> tuple[Plan, Report | None]:
        started = time.perf_counter()
        held, chats, persister = executor.held, self.guard.chats, self.guard.persister
        self.guard.notice_tampering()

        opens = job.is_prompt and job.report is None
        demand = Demand(job.tokens, max(job.limit, min(job.position, len(job.tokens) - 1)))
        cutout = None
        if chats is not None and opens and job.is_request:
            exact = held.tree.match(cursor.namespace, job.tokens).length
            lineage = chats.lineage(cursor.namespace, job.tokens, job.limit, exact)
            cursor.keys, cutout = lineage.keys, lineage.cutout
            if cutout is not None and held.pool.can_shift and cursor.store:
                demand = replace(demand, cutout=cutout)
        planner = Planner(held, executor.ram.policy, executor.ram.budget)
        plan = planner.plan(cursor, demand)
        if (
            persister is not None
            and job.admissions == 0
            and plan.reused < demand.limit
            and not plan.shift
        ):
            demand = replace(
                demand, stored=persister.find(cursor.namespace, job.tokens, plan.reused)
            )
            plan = planner.plan(cursor, demand)
        if not opens:
            return plan, None
        report = explain(
            plan, job, on_disk=demand.stored.length, cut_seen=cutout is not None, text=self._text
        )
        return plan, replace(report, plan_seconds=time.perf_counter() - started)

    def _admit(self, executor: Executor, cursor: Cursor, job: Job) -> Branch:
        plan, report = self._plan(executor, cursor, job)
        started = time.perf_counter()
        if report is not None:
            cursor.visit = self._turns.visit(cursor.namespace, job.tokens)
            cursor.prompt_length = len(job.tokens)
        was_parked = cursor.resident() is None
        branch = executor.apply(plan, cursor)
        if not cursor.store and not branch.tip.private:
            self.guard.discard_private(cursor)
        cursor.tip = branch.tip
        if was_parked and branch.length == job.position > cursor.prompt_length:
            executor.reopen(branch)
        is_long = job.admissions == 0 and len(job.tokens) - job.position >= _LEAST_SHARED
        if report is not None or is_long:
            parting = report.matched_tokens if report else plan.match.length
            self._place_checkpoints(executor, branch, job, parting, store=cursor.store)
        job.position = branch.length
        job.admissions += 1
        if report is not None:
            job.report = replace(report, restore_seconds=time.perf_counter() - started)
            if job.is_request:
                self.totals["hits" if report.cached_tokens else "misses"] += 1
                self.totals["cached_tokens"] += report.cached_tokens
                self.totals["decoded_tokens"] += report.decoded_tokens
        return branch

    def _place_checkpoints(
        self, executor: Executor, branch: Branch, job: Job, parting: int, *, store: bool
    ) -> None:
        if not (
            executor.memory.needs_checkpoints and store and (executor.ram.budget or executor.disk)
        ):
            return
        length = len(job.tokens)
        job.stops = dict.fromkeys(sparse_checkpoints(branch.length, length, self.n_ctx), True)
        job.stops |= {job.stable: False, length - 1: False}
        if branch.length + _LEAST_SHARED <= parting < length:
            job.stops[parting] = False
        elif branch.length == parting >= _LEAST_SHARED:
            executor.checkpoint(branch)

    def _decode(self, executor: Executor, branch: Branch, cursor: Cursor, job: Job) -> None:
        start, length = job.position, len(job.tokens)
        stop = min(length, start + executor.engine.n_batch, *(s for s in job.stops if s > start))
        is_last = stop == length and job.is_request
        rows = stop - start if job.on_rows else int(is_last)
        started = time.perf_counter()
        logits = executor.decode(branch, cursor, job.tokens[start:stop], rows)
        if job.on_rows is not None:
            job.on_rows(start, logits)
        if is_last:
            job.logits = logits[-1].copy()
        job.position = stop
        job.decode_seconds += time.perf_counter() - started
        if stop in job.stops:
            if not executor.checkpoint(branch) and self.guard.persister is not None:
                self.guard.persister.collect_tip(executor, branch)
            if job.stops[stop]:
                executor.ram.mark_spare(branch.tip)
