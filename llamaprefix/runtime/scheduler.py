"""The one operation: make a list of tokens resident, decode what is missing, return the logits.

Between two steps a request holds no lock. If its branch was moved out meanwhile, the next step
plans again and brings it back.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.core.tokens import Tokens
from llamaprefix.errors import PinError, StateError
from llamaprefix.insight.causes import Reader
from llamaprefix.report import Report
from llamaprefix.runtime.admission import Admitter
from llamaprefix.runtime.batcher import Batcher
from llamaprefix.runtime.executor import Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.pins import Hold

log = logging.getLogger("llamaprefix")

_RESTORE_TRIES = 3


class Scheduler:
    def __init__(self, guard: Guard, n_ctx: int, parallel: int, reader: Reader) -> None:
        self.guard = guard
        self.n_ctx = n_ctx
        self.epoch = 0  # counts calls of clear(), after which no earlier logits can be trusted
        self.admitter = Admitter(guard, n_ctx, reader)
        self._batcher = Batcher(guard, self.admitter, parallel)

    def evaluate(self, cursor: Cursor, job: Job) -> None:
        """Run `job` to its end, one batch at a time."""
        cursor.finished = False
        if job.is_prompt:
            self.guard.start_writer()
        if job.is_prompt and job.is_request and self.guard.pins:
            self._mend_pins()
        failures = 0
        while True:
            try:
                self._batcher.step(cursor, job)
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
            if not job.remaining:
                break
        if job.report is not None:
            job.report = replace(job.report, decode_seconds=job.decode_seconds)

    def preview(self, namespace: str, job: Job) -> Report:
        """The report that `job` would get now."""
        self.guard.run(lambda ex: self.admitter.preview(ex, namespace, job), reclaim=False)
        assert job.report is not None
        return job.report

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
