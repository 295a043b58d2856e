"""Log probabilities in OpenAI's two shapes."""

from __future__ import annotations

from collections import deque

from llamaprefix.chat.events import Json
from llamaprefix.engine.protocol import Logits
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.scheduler.logprobs import Logprob, logprob_of

_LEAST = -9999.0  # as at OpenAI, since JSON has no infinity


class LogprobWriter:
    """Collects one choice's log probabilities, and hands them out as their text is sent.

    `note` runs in the engine loop, and the rest where the reply is read.
    """

    def __init__(
        self, vocabulary: Vocabulary, n_top: int, markers: frozenset[int] | None, offset: int = 0
    ) -> None:
        """`markers` are the control tokens that a chat's reply shows, or None if it is no chat."""
        self._vocabulary = vocabulary
        self._piece_of = vocabulary.pieces_with(markers or frozenset())
        self._n_top = n_top
        self._is_chat = markers is not None
        self._unsent: deque[Logprob] = deque()
        self._owed = 0  # bytes that were sent ahead of their tokens
        self._offset = offset  # in characters, from the start of the prompt

    def note(self, token: int, logits: Logits) -> None:
        if self._piece_of(token) is not None:
            self._unsent.append(logprob_of(token, logits, self._n_top))

    def of_prompt(self, first_token: int, logprobs: list[Logprob]) -> Json:
        """Nothing comes before the first token, so it has no probability."""
        written = self._write([Logprob(first_token, 0.0, ()), *logprobs])
        written["token_logprobs"][0] = written["top_logprobs"][0] = None
        return written

    def of_text(self, text: str, *, and_the_rest: bool) -> Json:
        """Of the tokens that begin in `text`, which is the next part of the reply."""
        self._owed += len(text.encode())
        taken = []
        while self._unsent and (self._owed > 0 or and_the_rest):
            taken.append(self._unsent.popleft())
            self._owed -= len(self._piece_of(taken[-1].token) or b"")
        return self._write(taken)

    def _write(self, logprobs: list[Logprob]) -> Json:
        if self._is_chat:
            return {"content": [self._entry(each) for each in logprobs], "refusal": None}
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(each.token))
        return {
            "tokens": [self._name(each.token) for each in logprobs],
            "token_logprobs": [_finite(each.logprob) for each in logprobs],
            "top_logprobs": [
                {self._name(token): _finite(value) for token, value in (*each.top, each[:2])}
                for each in logprobs
            ],
            "text_offset": offsets,
        }

    def _entry(self, logprob: Logprob) -> Json:
        def of(token: int, value: float) -> Json:
            octets = list(self._bytes(token))
            return {"token": self._name(token), "logprob": _finite(value), "bytes": octets}

        return of(*logprob[:2]) | {"top_logprobs": [of(*each) for each in logprob.top]}

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.detokenize([token], special=True)

    def _name(self, token: int) -> str:
        octets = self._bytes(token)
        try:
            return octets.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in octets)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST
