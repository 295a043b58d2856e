"""Writing chats, so that every contestant gets the same questions and replies of one length."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from llamaprefix.testing.prose import prose

REPLY_TOKENS, SAMPLED_TOKENS, QUESTION_TOKENS = 16, 128, 20
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@dataclass(frozen=True)
class Request:
    messages: list[Any]
    prompt: list[int]
    reply: list[int]
    timed: bool  # False for a chat's opening turn, which is cold for every contestant
    stand_in: str = ""  # the script's text, if the contestant is to sample its own reply instead

    @property
    def is_sampled(self) -> bool:
        return bool(self.stand_in)

    @property
    def evaluated(self) -> list[int]:
        """The last token of a reply is sampled, but never decoded."""
        return self.prompt + self.reply[:-1]

    @property
    def arguments(self) -> dict[str, Any]:
        """A bias is the one way to script a reply that every server understands."""
        scripted = {"temperature": 0, "logit_bias": {str(self.reply[0]): 100}}
        common = {"messages": self.messages, "max_tokens": len(self.reply), "stream": True}
        return common | (SAMPLING if self.is_sampled else scripted)


class Script:
    """Writes chats for one model. A reply repeats one word, unless it is to be `natural`.

    If it is `sampled`, the model writes its replies itself. It must be one that never stops.
    """

    def __init__(self, model: Path, *, natural: bool = False, sampled: bool = False) -> None:
        self._vocabulary = Llama(str(model), vocab_only=True, verbose=False)
        self._natural, self._sampled = natural, sampled
        self._length = SAMPLED_TOKENS if sampled else REPLY_TOKENS
        ends = (self._vocabulary.token_eos(), self._vocabulary.token_bos())
        eos, bos = (self._vocabulary.detokenize([end], special=True).decode() for end in ends)
        template = self._vocabulary.metadata["tokenizer.chat_template"]
        self._format = Jinja2ChatFormatter(template, eos, bos)

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text.encode(), add_bos=False, special=True)

    def format(self, messages: list[Any]) -> str:
        return self._format(messages=messages).prompt

    def render(self, messages: list[Any]) -> list[int]:
        return self.tokenize(self.format(messages))

    def message(self, role: str, seed: object, tokens: int) -> dict[str, str]:
        return {"role": role, "content": prose(seed, tokens, lambda text: len(self.tokenize(text)))}

    def turn(
        self,
        chat: list[Any],
        seed: object,
        tokens: int = QUESTION_TOKENS,
        *,
        timed: bool = True,
        length: int = 0,
    ) -> Request:
        """Add a question and its reply to `chat`."""
        chat.append(self.message("user", seed, tokens))
        return self.answer(chat, seed, timed=timed, length=length)

    def answer(
        self, chat: list[Any], seed: object, *, timed: bool = True, length: int = 0
    ) -> Request:
        length = length or self._length
        reply = self.tokenize(self.message("assistant", (seed, "reply"), 2 * length)["content"])
        if not self._natural:
            reply = [next(filter(self._repeats_cleanly, reply[1:]))] * length
        text = self._text(reply := reply[:length])
        request = Request(
            list(chat), self.render(chat), reply, timed, text if self._sampled else ""
        )
        chat.append({"role": "assistant", "content": text})
        return request

    def _repeats_cleanly(self, token: int) -> bool:
        text = self._text([token] * 3)
        return text[-1].isalpha() and self.tokenize(text) == [token] * 3

    def _text(self, tokens: list[int]) -> str:
        return self._vocabulary.detokenize(tokens).decode()


def best_prefixes(requests: list[Request]) -> list[tuple[int, int]]:
    """For each request, the most that an exact cache could reuse, and the request that left it."""
    best = []
    for index, request in enumerate(requests):
        shared = (
            (Llama.longest_token_prefix(earlier.evaluated, request.prompt[:-1]), source)
            for source, earlier in enumerate(requests[:index])
        )
        best.append(max(shared, default=(0, -1)))
    return best


def least_decoded(requests: list[Request]) -> int:
    """Of prompts and replies. With no repeats among them, it is also the distinct state."""
    reusable = sum(length for length, _ in best_prefixes(requests))
    return sum(len(request.evaluated) for request in requests) - reusable
