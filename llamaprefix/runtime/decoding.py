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

_CHUNK_SECONDS = 0.1  # how long a long prompt may keep the other requests waiting
_TILE = 64  # flash attention on CPU is fastest on whole tiles of so many tokens
_MOST_SHORT = 8  # prompts of up to a tile are not cut, and so many are read in one step


class Decoder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._tiles = 1  # how many fit in a chunk's time

    def step(self, executor: Executor, calls: list[Call]) -> list[Call]:
        """Returns those that got their turn. The first prompts in `calls` go first."""
        served = [call for call in calls if call.job.remaining <= 1]
        prompts = [call for call in calls if call.job.remaining > 1]
        self._decode(executor, [call for call in served if call.job.remaining], 1)
        if not prompts:
            return served
        most = executor.engine.n_batch
        if sum(map(executor.held.is_active, executor.held.branches.values())) == 1:
            self._decode(executor, prompts[:1], most)
            return [*served, prompts[0]]
        short = [call for call in prompts if call.job.remaining <= _TILE][:_MOST_SHORT]
        self._read_short(executor, short)
        if long := [call for call in prompts if call.job.remaining > _TILE]:
            self._decode(executor, long[:1], min(most, self._tiles * _TILE))
        return served + short + long[:1]

    def _read_short(self, executor: Executor, calls: list[Call]) -> None:
        """Those of about one length share a batch, and their last few tokens come after."""
        most = executor.engine.n_batch
        length = _length_to_share(sorted(_until_stop(call.job) for call in calls), most)
        sharing = [call for call in calls if 0 < length <= _until_stop(call.job)]
        self._decode(executor, sharing[: most // max(1, length)], length)
        for call in calls:
            if call.job.remaining > (call in sharing):  # a last token goes with the streams
                self._decode(executor, [call], most)

    def _decode(self, executor: Executor, calls: list[Call], most: int) -> None:
        """One batch, with the same number of tokens for each call."""
        if not calls:
            return
        length = min(most, *(_until_stop(call.job) for call in calls))
        parts = [_part(call.cursor, call.job, call.job.position + length) for call in calls]
        wanted = [_rows(call.job, call.job.position + length) for call in calls]
        started, rows = time.perf_counter(), executor.decode_together(parts, wanted)
        seconds = time.perf_counter() - started
        if length >= _TILE and len(calls) == 1:
            self._tiles = max(1, int(_CHUNK_SECONDS / seconds * length / _TILE))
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


def _length_to_share(lengths: list[int], n_batch: int) -> int:
    """The length that puts the most tokens in one batch, or 0 if no two would gain by it."""

    def tokens(index: int) -> int:
        return min(len(lengths) - index, n_batch // lengths[index]) * lengths[index]

    best = max(range(len(lengths) - 1), key=tokens, default=None)
    return 0 if best is None or tokens(best) <= lengths[-1] else lengths[best]


def _until_stop(job: Job) -> int:
    return min([len(job.tokens), *(s for s in job.stops if s > job.position)]) - job.position


def _rows(job: Job, stop: int) -> int:
    return stop - job.position if job.on_rows else int(stop == len(job.tokens) and job.is_request)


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
