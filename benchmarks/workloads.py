"""The traffic. Replies are scripted, so that every contestant gets exactly the same requests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from llamaprefix.testing.prose import prose

REPLY_TOKENS, QUESTION_TOKENS = 16, 20


@dataclass(frozen=True)
class Request:
    messages: list[Any]
    prompt: list[int]
    reply: list[int]
    timed: bool  # False for a chat's opening turn, which is cold for every contestant

    @property
    def evaluated(self) -> list[int]:
        """The last token of a reply is sampled, but never decoded."""
        return self.prompt + self.reply[:-1]


class Script:
    """Writes chats for one model."""

    def __init__(self, model: Path) -> None:
        self._vocabulary = Llama(str(model), vocab_only=True, verbose=False)
        ends = (self._vocabulary.token_eos(), self._vocabulary.token_bos())
        eos, bos = (self._vocabulary.detokenize([end], special=True).decode() for end in ends)
        template = self._vocabulary.metadata["tokenizer.chat_template"]
        self._format = Jinja2ChatFormatter(template, eos, bos)

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text.encode(), add_bos=False, special=True)

    def render(self, messages: list[Any]) -> list[int]:
        return self.tokenize(self._format(messages=messages).prompt)

    def message(self, role: str, seed: object, tokens: int) -> dict[str, str]:
        return {"role": role, "content": prose(seed, tokens, lambda text: len(self.tokenize(text)))}

    def turn(self, chat: list[Any], seed: object, tokens: int, *, timed: bool = True) -> Request:
        """Add a question and its reply to `chat`."""
        chat.append(self.message("user", seed, tokens))
        text = self.message("assistant", (seed, "reply"), 2 * REPLY_TOKENS)["content"]
        reply = self.tokenize(text)[:REPLY_TOKENS]
        request = Request(list(chat), self.render(chat), reply, timed)
        chat.append({"role": "assistant", "content": self._vocabulary.detokenize(reply).decode()})
        return request


def interleaved(
    script: Script, rules: int = 0, opening: int = 1250, turns: int = 5
) -> Iterator[Request]:
    """Four users take turns."""
    chats: list[list[Any]] = [
        [script.message("system", "rules", rules)] if rules else [] for _ in range(4)
    ]
    for turn in range(turns):
        for user, chat in enumerate(chats):
            yield script.turn(
                chat, (user, turn), QUESTION_TOKENS if turn else opening, timed=turn > 0
            )


def side_requests(script: Script) -> Iterator[Request]:
    """One long chat, with a short request for a title after every turn."""
    chat: list[Any] = []
    for turn in range(9):
        yield script.turn(chat, turn, QUESTION_TOKENS if turn else 1250, timed=turn > 0)
        title = [{"role": "system", "content": "Write a title for these notes."}]
        yield script.turn(title, ("title", turn), 60, timed=turn > 0)


def no_reuse(script: Script) -> Iterator[Request]:
    """Prompts that share only the template's first tokens."""
    for index in range(17):
        yield script.turn(
            [script.message("system", index, 500)], index, QUESTION_TOKENS, timed=index > 0
        )


def dropping(script: Script, turns: int, limit: int) -> Iterator[Request]:
    """One chat, whose app drops the oldest turns so that the prompt stays within `limit`."""
    chat: list[Any] = [script.message("system", "rules", 100)]
    for turn in range(turns):
        question = script.message("user", turn, QUESTION_TOKENS)
        while len(script.render([*chat, question])) > limit:
            del chat[1:3]
        yield script.turn(chat, turn, QUESTION_TOKENS)


def best_prefixes(requests: list[Request]) -> list[tuple[int, int]]:
    """For each request, the most that any cache could reuse, and the request that left it."""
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
