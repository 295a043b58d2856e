"""The reuse that logged requests get, and the causes of the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from llamaprefix.cache.reporting import Prompt
from llamaprefix.chat.prompter import Prompter
from llamaprefix.chat.render.media import without_images
from llamaprefix.chat.renderer import Renderer
from llamaprefix.core.branch import Handle
from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.engine.costs import Costs
from llamaprefix.engine.kinds import classify
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import TEMPLATE_FAULTS
from llamaprefix.insight.places import Chat
from llamaprefix.replay.log import Logged
from llamaprefix.replay.null import TOKEN_BYTES, null_loop
from llamaprefix.scheduler.request import Params, Request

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
    def __init__(
        self, vocabulary: Vocabulary, capacity: int, n_ctx: int, chat_format: str | None = None
    ) -> None:
        self.findings = Findings()
        self._vocabulary = vocabulary
        self._chat_format = chat_format
        self._memory = classify(vocabulary.model.model, has_weights=False)
        costs = Costs(TOKEN_BYTES, _CHECKPOINT_TOKENS * TOKEN_BYTES)
        self._loop = null_loop(
            self._memory, costs, MOST_TOKENS, capacity * TOKEN_BYTES, vocabulary, n_ctx
        )

    def serve(self, logged: Logged) -> None:
        try:
            request, reply = self._request(logged)
        except TEMPLATE_FAULTS as error:
            raise ValueError(f"{logged.place}: {error}") from error
        handle, length = request.handle, len(request.tokens)
        self._loop.evaluate(request)
        report = request.report(Chat(logged.prompt if logged.is_chat else (), logged.tools))
        self.findings.note(report.diagnose(), logged.place)
        self.findings.requests += 1
        self.findings.prompt_tokens += length
        self.findings.cached_tokens += report.cached_tokens
        if reply:
            self.findings.has_replies = True
            tokens = np.concatenate([request.tokens, np.array(reply, np.int32)])
            self._loop.evaluate(Request(handle, tokens, length, n_computed=length))
        self._loop.release(handle)

    def _request(self, logged: Logged) -> tuple[Request, list[int]]:
        tokenize = partial(self._vocabulary.tokenize, namespace="")
        prompter = Prompter(self._vocabulary, tokenize, logged.options, None, self._chat_format)
        renderer = Renderer(prompter, MOST_TOKENS + 1)
        chat, shaping = logged.prompt, {"tools": logged.tools}
        chat = without_images(chat) if logged.is_chat else chat
        tokens, _ = renderer.request(chat, logged.tools)
        reply = self._vocabulary.tokenize(logged.reply.encode(), add_bos=False)
        if not 0 < len(tokens) <= MOST_TOKENS - len(reply):
            raise ValueError(f"a request must have from 1 to {MOST_TOKENS:,} tokens")
        if logged.tools and logged.is_chat and self.findings.renders_tools is None:
            without = renderer.render(chat, {})
            self.findings.renders_tools = not np.array_equal(tokens, without)
        unstable = None
        if logged.is_chat and self._memory.needs_checkpoints:
            unstable = renderer.unstable_length(chat, shaping)
        prompt = Prompt(
            reuse=logged.reuse, stable=0 if unstable is None else len(tokens) - unstable
        )
        handle, limit = Handle(logged.namespace, logged.store), (len(tokens) - 1) * logged.reuse
        return Request(handle, tokens, limit, Params(prompt=prompt)), reply
