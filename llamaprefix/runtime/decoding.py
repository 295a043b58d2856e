"""One step for the running requests: a token for each stream, and a chunk of the prompts.

The two never share a batch. llama.cpp keeps sequences apart only in a batch that has as many
tokens of each; in any other, every token attends over the cells of them all.
"""

from __future__ import annotations

import time

from llamaprefix.core.branch import Branch, Cursor
from llamaprefix.engine.context import Logits
from llamaprefix.runtime.admission import can_go_on
from llamaprefix.runtime.executor import Decoding, Executor
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.lobby import Call

_CHUNK_SECONDS = 0.1  # how long prompts may keep the other requests waiting
_TILE = 64  # flash attention on CPU is fastest on whole tiles of so many tokens


class Decoder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._tiles = 1  # how many fit in a chunk's time

    def step(self, executor: Executor, calls: list[Call]) -> list[Call]:
        """Returns those that got their turn. The first prompts in `calls` go first."""
        streams = [call for call in calls if call.job.remaining == 1]
        served = streams + [call for call in calls if not call.job.remaining]
        prompts = [call for call in calls if call.job.remaining > 1]
        if len(streams) > 1:
            self._decode_together(executor, streams)
        elif streams:
            self._decode(executor, streams[0], 1)
        if prompts:
            budget = executor.engine.n_batch
            if sum(map(executor.held.is_active, executor.held.branches.values())) > 1:
                budget = min(budget, self._tiles * _TILE)
            for call in prompts:
                if budget > 0:
                    budget -= self._decode(executor, call, budget)
                    served.append(call)
        return served

    def _decode(self, executor: Executor, call: Call, most: int) -> int:
        job = call.job
        start, length = job.position, len(job.tokens)
        stop = min(length, start + most)
        if job.stops:
            stop = min([stop, *(each for each in job.stops if each > start)])
        rows = stop - start if job.on_rows else int(stop == length and job.is_request)
        started, part = time.perf_counter(), _part(call.cursor, job, stop)
        logits = executor.decode(part, rows)
        seconds = time.perf_counter() - started
        if stop - start >= _TILE:
            self._tiles = max(1, int(_CHUNK_SECONDS / seconds * (stop - start) / _TILE))
        _deliver(job, part, logits, seconds)
        self._keep_checkpoint(executor, part.branch, job)
        return stop - start

    def _decode_together(self, executor: Executor, calls: list[Call]) -> None:
        started, parts = (
            time.perf_counter(),
            [_part(call.cursor, call.job, len(call.job.tokens)) for call in calls],
        )
        rows = executor.decode_together(parts)
        seconds = time.perf_counter() - started
        for call, part, row in zip(calls, parts, rows, strict=True):
            _deliver(call.job, part, row, seconds)
        for call, part in zip(calls, parts, strict=True):
            self._keep_checkpoint(executor, part.branch, call.job)

    def _keep_checkpoint(self, executor: Executor, branch: Branch, job: Job) -> None:
        if job.position in job.stops:
            if not executor.checkpoint(branch) and self._guard.persister is not None:
                self._guard.persister.collect_tip(executor, branch)
            if job.stops[job.position]:
                executor.ram.mark_spare(branch.tip)


def next_token(executor: Executor, cursor: Cursor, job: Job) -> bool:
    """The short way for a stream that is alone and in place. False means that it isn't one."""
    if job.is_prompt or job.stops or job.remaining != 1 or not can_go_on(executor, cursor, job):
        return False
    part = _part(cursor, job, len(job.tokens))
    _deliver(job, part, executor.decode(part, 1), 0.0)
    return True


def _part(cursor: Cursor, job: Job, stop: int) -> Decoding:
    """It has a copy of the tokens: a caller that is interrupted may go on to change its own."""
    branch, start = cursor.resident(), job.position
    assert branch is not None and branch.length == start
    return Decoding(branch, cursor, start, job.tokens[start:stop].copy())


def _deliver(job: Job, part: Decoding, logits: Logits, seconds: float) -> None:
    stop = part.start + len(part.tokens)
    if job.on_rows is not None:
        job.on_rows(part.start, logits)
    if stop == len(job.tokens) and job.is_request:
        job.logits = logits[-1].copy()
    job.position = stop
    job.decode_seconds += seconds
