"""The reuse that logged requests get, and the causes of the rest."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from cachetools import LRUCache

from llamaprefix.cache.reporting import Prompt
from llamaprefix.chat.renderer import Breakpoint, Renderer
from llamaprefix.core.branch import Handle
from llamaprefix.core.span import Span
from llamaprefix.diagnosis import Cause, Diagnosis
from llamaprefix.engine.costs import Costs
from llamaprefix.engine.kinds import classify, hyperparameter
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import TEMPLATE_FAULTS
from llamaprefix.insight.places import Chat, content_of
from llamaprefix.replay.log import Logged
from llamaprefix.replay.null import TOKEN_BYTES, null_loop
from llamaprefix.scheduler.request import NotWorthIt, Params, Request
from llamaprefix.scheduler.upkeep import warm_up
from llamaprefix.serve.settings import Defaults

MOST_TOKENS = 2**20  # in one request
_OPEN_CHATS = 4096
_CHECKPOINT_TOKENS = 256  # what a checkpoint is taken to weigh


@dataclass
class Finding:
    example: Diagnosis  # the costliest
    place: str
    requests: int = 0
    lost_tokens: int = 0
    shift_saves: int = 0
    across_chats_saves: int = 0

    @property
    def total(self) -> Diagnosis:
        """The example, with the counts of all its requests."""
        return replace(
            self.example,
            lost_tokens=self.lost_tokens,
            shift_saves=self.shift_saves,
            across_chats_saves=self.across_chats_saves,
        )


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
            finding.shift_saves += diagnosis.shift_saves
            finding.across_chats_saves += diagnosis.across_chats_saves
            if diagnosis.lost_tokens > finding.example.lost_tokens:
                finding.example, finding.place = diagnosis, place


class _Answered(NamedTuple):
    """What lookahead would have needed of a request."""

    handle: Handle
    prompt_end: Span | None
    reply: str


class Replay:
    """Serves logged requests on an engine with no model, and adds up `findings`.

    With `lookahead`, the server is taken to be idle between two turns of a chat for as long as
    lookahead needs. A log seldom has a reply's calls, so that work is done as the next turn comes.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        capacity: int,
        n_ctx: int | None,
        defaults: Defaults,
        *,
        lookahead: bool,
    ) -> None:
        self.findings = Findings()
        self._vocabulary = vocabulary
        self._defaults = defaults
        self._answered = LRUCache[bytes, _Answered](_OPEN_CHATS) if lookahead else None
        self._memory = classify(vocabulary.model.model, has_weights=False)
        costs = Costs(TOKEN_BYTES, _CHECKPOINT_TOKENS * TOKEN_BYTES)
        n_ctx = n_ctx or int(hyperparameter(vocabulary.model.model, "context_length") or 0)
        self._loop = null_loop(
            self._memory, costs, MOST_TOKENS, capacity * TOKEN_BYTES, vocabulary, n_ctx
        )

    def serve(self, logged: Logged) -> None:
        tokenize = partial(self._vocabulary.tokenize, namespace="")
        prompter = self._defaults.prompter(self._vocabulary, tokenize, logged.options)
        renderer = Renderer(prompter, MOST_TOKENS + 1)
        try:
            request, reply = self._request(renderer, logged)
        except TEMPLATE_FAULTS as error:
            raise ValueError(f"{logged.place}: {error}") from error
        self._look_ahead(renderer, logged)
        handle, length = request.handle, len(request.tokens)
        self._loop.evaluate(request)
        if self._answered is not None and logged.is_chat and logged.store and logged.reuse:
            assert handle.tip is not None
            handle.tip.sealed = True  # or the reply would be merged into it
            self._answered[_digest(logged, logged.prompt)] = _Answered(
                handle, handle.tip, logged.reply
            )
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

    def _request(self, renderer: Renderer, logged: Logged) -> tuple[Request, list[int]]:
        chat = logged.prompt
        tokens, _ = renderer.request(chat, logged.tools)
        reply = self._vocabulary.tokenize(logged.reply.encode(), add_bos=False)
        if not 0 < len(tokens) <= MOST_TOKENS - len(reply):
            raise ValueError(f"a request must have from 1 to {MOST_TOKENS:,} tokens")
        if logged.tools and logged.is_chat and self.findings.renders_tools is None:
            without = renderer.render(chat, {})
            self.findings.renders_tools = not np.array_equal(tokens, without)
        unstable = None
        if logged.is_chat and self._memory.needs_checkpoints:
            unstable = renderer.unstable_length(chat, {"tools": logged.tools})
        prompt = Prompt(
            reuse=logged.reuse, stable=0 if unstable is None else len(tokens) - unstable
        )
        handle, limit = Handle(logged.namespace, logged.store), (len(tokens) - 1) * logged.reuse
        return Request(handle, tokens, limit, Params(prompt=prompt)), reply

    def _look_ahead(self, renderer: Renderer, logged: Logged) -> None:
        """Decode what the server would have, after the request that this chat goes on from."""
        if self._answered is None or not logged.is_chat:
            return
        chat, shaping = logged.prompt, {"tools": logged.tools}
        at = max((n for n, each in enumerate(chat) if each["role"] == "assistant"), default=0)
        earlier = self._answered.pop(_digest(logged, chat[:at]), None)
        if earlier is None or earlier.prompt_end is None or earlier.prompt_end.removed:
            return
        said = chat[at]
        if earlier.reply and not earlier.reply.strip().endswith(content_of(said)):
            said = said | {"content": earlier.reply}  # the client has changed it
        with contextlib.suppress(*TEMPLATE_FAULTS, NotWorthIt):
            tokens, _ = renderer.next_turns([*chat[:at], said], shaping, None)
            if tokens is not None and not earlier.reply and not said.get("tool_calls"):
                (start,) = renderer.positions(chat, shaping, [Breakpoint(at, "")]) or (0,)
                tokens = tokens[:start]  # a reply that the log lacks counts as new text
            if tokens is not None and len(tokens):
                handle = earlier.handle.for_lookahead(len(tokens), is_outgrown=True)
                try:
                    self._loop.evaluate(warm_up(handle, tokens))
                finally:
                    self._loop.release(handle)


def _digest(logged: Logged, messages: list[Any]) -> bytes:
    facts = logged.namespace, logged.tools, logged.options.template_kwargs, messages
    return xxhash.xxh3_128_digest(ascii(facts).encode())
