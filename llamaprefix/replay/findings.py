"""The reuse that logged requests get, and the causes of the rest."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from llamaprefix.core.branch import Cursor
from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.dropin.prompts import REFUSALS
from llamaprefix.dropin.vocabulary import Vocabulary
from llamaprefix.engine.costs import Costs
from llamaprefix.insight.causes import diagnose
from llamaprefix.insight.places import Chat
from llamaprefix.replay.log import Logged
from llamaprefix.replay.paper import TOKEN_BYTES, paper_scheduler
from llamaprefix.runtime.job import Job

MOST_TOKENS = 2**20  # in one request
_CHECKPOINT_TOKENS = 256  # what a checkpoint is taken to weigh


@dataclass
class Finding:
    example: Diagnosis  # the costliest
    place: str
    requests: int = 0
    lost_tokens: int = 0


@dataclass
class Findings:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    has_replies: bool = False
    renders_tools: bool | None = None  # None until a request has tools
    _found: dict[tuple[Cause, bool], Finding] = field(default_factory=dict)

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    def ranked(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: -finding.lost_tokens)

    def note(self, diagnosis: Diagnosis, place: str) -> None:
        if diagnosis.cause is not Cause.NONE:
            key = diagnosis.cause, diagnosis.role == "system"
            finding = self._found.setdefault(key, Finding(diagnosis, place))
            finding.requests += 1
            finding.lost_tokens += diagnosis.lost_tokens
            if diagnosis.lost_tokens > finding.example.lost_tokens:
                finding.example, finding.place = diagnosis, place


class Replay:
    def __init__(self, vocabulary: Vocabulary, capacity: int, n_ctx: int) -> None:
        self.findings = Findings()
        self._vocabulary = vocabulary
        self._memory = vocabulary.kind_of_memory()
        costs = Costs(TOKEN_BYTES, _CHECKPOINT_TOKENS * TOKEN_BYTES)
        self._scheduler = paper_scheduler(
            self._memory, costs, MOST_TOKENS, capacity * TOKEN_BYTES, vocabulary.reader, n_ctx
        )

    def serve(self, request: Logged) -> None:
        try:
            job, reply = self._job(request)
        except REFUSALS as error:
            raise ValueError(f"{request.place}: {error}") from error
        cursor, length = Cursor(request.namespace), len(job.tokens)
        self._scheduler.evaluate(cursor, job)
        assert job.report is not None and job.evidence is not None
        chat = Chat(request.prompt if request.is_chat else (), request.tools)
        self.findings.note(diagnose(job.report, job.evidence, chat), request.place)
        self.findings.requests += 1
        self.findings.prompt_tokens += length
        self.findings.cached_tokens += job.report.cached_tokens
        if reply:
            self.findings.has_replies = True
            tokens = np.concatenate([job.tokens, np.array(reply, np.int32)])
            self._scheduler.evaluate(cursor, Job(tokens=tokens, position=length, limit=length))
        self._scheduler.guard.finish(cursor)

    def _job(self, request: Logged) -> tuple[Job, list[int]]:
        vocabulary = self._vocabulary
        tokens = vocabulary.tokens(request.prompt, request.tools)
        reply = vocabulary.reader.tokenize(request.reply.encode(), add_bos=False)
        if not 0 < len(tokens) <= MOST_TOKENS - len(reply):
            raise ValueError(f"a request must have from 1 to {MOST_TOKENS:,} tokens")
        if request.tools and request.is_chat and self.findings.renders_tools is None:
            without = vocabulary.tokens(request.prompt)
            self.findings.renders_tools = not np.array_equal(tokens, without)
        job = Job(tokens=tokens, limit=len(tokens) - 1, is_prompt=True)
        if request.is_chat and self._memory.needs_checkpoints:
            job.stable = vocabulary.stable_length(request.prompt, request.tools)
        return job, reply
