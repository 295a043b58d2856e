"""From the arguments of a completion to its sampled text, and from that text to events."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from llamaprefix.chat.events import Event, Finish, Json, Logprobs, Text
from llamaprefix.chat.parse.parser import Parser
from llamaprefix.engine.sampling import Bias
from llamaprefix.errors import ContextOverflow
from llamaprefix.model.logprobs import LogprobWriter
from llamaprefix.scheduler.reply import Reply


def reply_limit(n_prompt: int, n_ctx: int, wanted: float | None) -> int:
    if n_prompt >= n_ctx:
        raise ContextOverflow(n_prompt, n_ctx)
    room = n_ctx - n_prompt
    return room if wanted is None or wanted <= 0 else math.ceil(min(wanted, room))


def bias_as_processor(arguments: Json, n_vocab: int) -> Json:
    """The arguments to replace. Given both a bias and a processor, upstream drops both."""
    processors = arguments.get("logits_processor")
    if biases := arguments.get("logit_bias"):
        processors = [*(processors or ()), Bias(biases, n_vocab)]
    return {"logit_bias": None, "logits_processor": processors}


def stops_of(arguments: Json) -> list[str]:
    stop = arguments.get("stop")
    return stop if isinstance(stop, list) else [stop] if isinstance(stop, str) else []


def usage_of(n_prompt: int, n_completion: int) -> Json:
    return {
        "prompt_tokens": n_prompt,
        "completion_tokens": n_completion,
        "total_tokens": n_prompt + n_completion,
    }


class ReplyEvents:
    """Turns the chunks of one reply into events. Without a `parser`, all of it is text."""

    def __init__(
        self, parser: Parser | None, logprobs: LogprobWriter | None, stops: Sequence[str]
    ) -> None:
        """`stops` are the caller's own, one of which `finish` may name."""
        self.has_ended = False  # the turn is over, although no end token has come
        self._parser = parser
        self._logprobs = logprobs
        self._stops = stops

    def feed(self, texts: Iterable[str]) -> list[Event]:
        events: list[Event] = []
        for text in texts:
            if self._logprobs is not None and (text or self._parser):
                events.append(Logprobs(self._logprobs.of_text(text, and_the_rest=False)))
            if self._parser is None:
                events += [Text(text)] if text else []
                continue
            events += self._parser.feed(text)
            if self._parser.has_ended:
                self.has_ended = True
                break
        return events

    def finish(self, reply: Reply, usage: Json) -> list[Event]:
        events: list[Event] = []
        if self._logprobs is not None:
            events.append(Logprobs(self._logprobs.of_text("", and_the_rest=reply.stop is None)))
        is_cut_short = reply.finish_reason == "length" and not self.has_ended
        reason = "length" if is_cut_short else "stop"
        if self._parser is not None:
            events += self._parser.finish(is_cut_short=is_cut_short)
            reason = "tool_calls" if self._parser.n_calls and not is_cut_short else reason
        stop = next((each for each in self._stops if each.encode() == reply.stop), None)
        return [
            *events,
            Finish(reason, usage, stop, self._parser.n_thought_pieces if self._parser else 0),
        ]
