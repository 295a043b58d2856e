"""Making one choice of a request ready for the model. It runs on a worker thread."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from llamaprefix.cache.reporting import Prompt
from llamaprefix.chat.events import Json
from llamaprefix.chat.parse.syntax import Start
from llamaprefix.chat.prompter import Prompter
from llamaprefix.core.images import FIRST_ID
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.projector import Images, images_of
from llamaprefix.engine.sampling import Bias, QuickProcessor, Sampler, stock_chain
from llamaprefix.engine.validation import as_tokens
from llamaprefix.errors import EmptyPromptError, PromptError
from llamaprefix.insight.places import Chat
from llamaprefix.model.logprobs import LogprobWriter
from llamaprefix.model.model import Model, Sampling
from llamaprefix.model.replies import ReplyEvents, reply_limit, stops_of
from llamaprefix.scheduler.reply import Reply
from llamaprefix.serve.query import Query

_OF_CHATS, _OF_TEXTS = {"temperature": 0.2}, {"temperature": 0.8, "max_tokens": 16}  # as in stock
_NOT_OF_THE_CHAIN = ("temperature", "max_tokens", "stop", "logit_bias")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    tokens: Tokens
    images: Images
    prompt: Prompt
    chat: Chat
    text: str = ""  # of a prompt that is no chat, where the reply needs it
    sampling: Sampling
    logprobs: LogprobWriter | None
    events: ReplyEvents


class Preparer:
    """Renders the prompt and builds the sampler. `prepare` raises all that is wrong with them."""

    def __init__(
        self, model: Model, prompter: Prompter, request: Query, index: int, *, reuse: bool
    ) -> None:
        self._model = model
        self._vocabulary = model.vocabulary
        self._prompter = prompter
        self._renderer = model.renderer(prompter)
        self._request = request
        self._index = index
        self._reuse = reuse
        self._arguments: Json = (_OF_CHATS if request.messages else _OF_TEXTS) | request.sampling

    def prepare(self) -> Prepared:
        return self._vocabulary.lifetime.use(self._chat if self._request.messages else self._text)

    def _chat(self) -> Prepared:
        request, renderer, shaping = self._request, self._renderer, {"tools": self._request.tools}
        given = request.messages or []
        messages, dropped = renderer.fit(given, shaping, self._arguments.get("max_tokens"))
        chat = self._prompter.prepare(messages, request.tools, self._model.n_ctx)
        tokens = as_tokens(chat.tokens, self._vocabulary.size, images_of(chat.tokens))
        stable, breakpoints = 0, tuple[int, ...]()
        if self._model.manager.memory.needs_checkpoints:  # which are saved at those places
            unstable = renderer.unstable_length(messages, shaping)
            stable = 0 if unstable is None else len(tokens) - unstable
            kept = [at for at in request.breakpoints if not dropped or at.message < dropped[0]]
            breakpoints = renderer.positions(messages, shaping, kept)

        logprobs = self._logprobs(chat.markers)
        return Prepared(
            tokens=tokens,
            images=images_of(chat.tokens),
            prompt=Prompt(
                reuse=self._reuse, stable=stable, breakpoints=breakpoints, retains=request.retains
            ),
            chat=Chat(tuple(given), request.tools, dropped),
            sampling=self._sampling(tokens, chat.mask, logprobs, chat.markers, list(chat.stops)),
            logprobs=logprobs,
            events=ReplyEvents(chat.parser, logprobs, stops_of(self._arguments)),
        )

    def _text(self) -> Prepared:
        request, prompt = self._request, self._request.prompt_of(self._index)
        tokens, _ = self._renderer.request(prompt, None)
        text = prompt if isinstance(prompt, str) else ""
        if request.echo or request.n_top is not None:
            text = text or self._vocabulary.text(tokens)
        mask = None
        if request.options.schema is not None:
            dialect = self._prompter.dialect(with_tools=False)
            mask = dialect.mask(Start(), [], request.options, is_chat=False)

        logprobs = self._logprobs(None, offset=0 if request.echo else len(text))
        return Prepared(
            tokens=tokens,
            images={},
            prompt=Prompt(reuse=self._reuse, retains=request.retains),
            chat=Chat(),
            text=text,
            sampling=self._sampling(tokens, mask, logprobs, frozenset(), []),
            logprobs=logprobs,
            events=ReplyEvents(None, logprobs, ()),
        )

    def _logprobs(self, markers: frozenset[int] | None, offset: int = 0) -> LogprobWriter | None:
        n_top = self._request.n_top
        return None if n_top is None else LogprobWriter(self._vocabulary, n_top, markers, offset)

    def _sampling(
        self,
        tokens: Tokens,
        mask: QuickProcessor | None,
        logprobs: LogprobWriter | None,
        markers: frozenset[int],
        template_stops: list[str],
    ) -> Sampling:
        if not len(tokens):
            raise EmptyPromptError("the prompt is empty")
        limit = reply_limit(len(tokens), self._model.n_ctx, self._arguments.get("max_tokens"))
        if tokens[-1] >= FIRST_ID:
            raise PromptError("the prompt must end with text, since an image gives no logits")
        stops = [stop.encode() for stop in stops_of(self._arguments) + template_stops]
        return Sampling(
            pick=self._sampler(mask).pick,
            reply=Reply(self._vocabulary.pieces_with(markers), stops, limit),
            forced=mask.forced if mask else None,
            on_sample=logprobs.note if logprobs else None,
        )

    def _sampler(self, mask: QuickProcessor | None) -> Sampler:
        arguments, size, seed = self._arguments, self._vocabulary.size, self._request.seed
        if seed is None:
            seed = secrets.randbits(31)
        else:
            seed = (seed + self._index % self._request.n) % (2**32 - 1)
        settings = {name: each for name, each in arguments.items() if name not in _NOT_OF_THE_CHAIN}
        window = self._model.settings.last_n_tokens_size
        chain = stock_chain(size, seed, window, temp=arguments["temperature"], **settings)
        bias = Bias(arguments["logit_bias"], size) if arguments.get("logit_bias") else None
        return Sampler(chain, size, settings, list(filter(None, [mask, bias])))
