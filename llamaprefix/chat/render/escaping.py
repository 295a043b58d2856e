"""Keeping what users write from being tokenized as a template's markers.

A prompt is rendered to one text, and only then tokenized. So before rendering, each character of a
user's message or a tool's result that could open a marker gets a `FLAG` behind it. Afterwards the
flags tell a user's `<|im_end|>` from the template's, even if the template cut a word out of it.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping

from llama_cpp import llama_cpp as api

from llamaprefix.chat.events import Json
from llamaprefix.chat.render import media
from llamaprefix.errors import ArgumentError

FLAG = f"zq{secrets.token_hex(4)}"  # letters and digits pass through any template unchanged

MOST_BRACKETS = 2**20  # in one chat; it bounds what flags add to it

_BRACKETS = "<["
_TRUSTED = ("system", "assistant")
_LABELS = ("name", "tool_call_id")
_CONTROL = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
_FLAGGED_PLACE = re.compile(f"<{FLAG}({media.PLACE.pattern[1:]})")
_MARKUP = re.compile(r"<.+>|\[.+\]")

Tokenize = Callable[[bytes, bool], list[int]]  # with no BOS; the flag is llama.cpp's `special`


def markers_of(vocab: api.llama_vocab_p, template: str) -> dict[str, int]:
    """Each control token's text and attributes, and those of the template's own tags.

    Some vocabularies, such as gpt-oss's, have their markers as user-defined tokens.
    """
    markers = {}
    for token in range(api.llama_vocab_n_tokens(vocab)):
        attributes = api.llama_vocab_get_attr(vocab, token)
        if attributes & (_CONTROL | api.LLAMA_TOKEN_ATTR_USER_DEFINED):
            text = api.llama_vocab_get_text(vocab, token).decode(errors="replace")
            is_tag = _MARKUP.fullmatch(text) and text in template
            if len(text) > 1 and (attributes & _CONTROL or is_tag):
                markers[text] = attributes
    return markers


class Escaper:
    """Flags users' text, and tokenizes a prompt that has flags, for one vocabulary's `markers`."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._attributes = markers
        self._marker = re.compile(f"({_any_of(markers)})")
        unusual = _any_of(text for text in markers if text[0] not in _BRACKETS)
        self._unusual_opening = re.compile(rf"(?={unusual})[\s\S]")

    def flagged(self, chat: list[Json]) -> list[Json]:
        """Of messages as `for_template` gives them."""
        texts = (str(each["content"]) for each in chat if each["role"] not in _TRUSTED)
        if sum(text.count(bracket) for text in texts for bracket in _BRACKETS) > MOST_BRACKETS:
            limit = f"users' messages and tools' results may have {MOST_BRACKETS:,} of < and ["
            raise ArgumentError("messages", limit)
        return [each if each["role"] in _TRUSTED else self._message(each) for each in chat]

    def has_same_markers(self, prompt: str, other: str) -> bool:
        return self._marker.findall(prompt) == self._marker.findall(other)

    def is_needed(self, prompt: str) -> bool:
        """Whether the prompt would have more markers without its flags."""
        return FLAG in prompt and not self.has_same_markers(prompt, unflagged(prompt))

    def tokens(self, prompt: str, tokenize: Tokenize) -> list[int]:
        """As llama.cpp would give them, had it known which markers are only spelt."""
        ids: list[int] = []
        parts = ["", *self._marker.split(prompt), ""]  # markers, and the text between each two
        ordinary = ""  # what can go to llama.cpp as it is
        for before, flagged, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            text = unflagged(flagged)
            if self._marker.search(text):
                ids += tokenize(ordinary.encode(), True)
                ids += self._as_characters(self._stripped(before, text, after), tokenize)
                ordinary = after
            else:
                ordinary += text + after
        return ids + tokenize(ordinary.encode(), True)

    def _message(self, message: Json) -> Json:
        labels = (name for name in _LABELS if self._marker.search(str(message.get(name))))
        flagged = {name: self._flagged(message[name]) for name in ("content", *labels)}
        if "images" in message:  # their places stay as they are
            flagged["content"] = _FLAGGED_PLACE.sub(r"<\1", str(flagged["content"]))
        return message | flagged

    def _flagged(self, value: object) -> object:
        if isinstance(value, str):
            value = self._unusual_opening.sub(rf"\g<0>{FLAG}", value)
            return value.replace("<", f"<{FLAG}").replace("[", f"[{FLAG}")
        if isinstance(value, Mapping):
            return {self._flagged(key): self._flagged(each) for key, each in value.items()}
        return list(map(self._flagged, value)) if isinstance(value, list | tuple) else value

    def _stripped(self, before: str, text: str, after: str) -> str:
        """Some markers take in the white space beside them."""
        if self._attributes.get(before, 0) & api.LLAMA_TOKEN_ATTR_RSTRIP:
            text = text.lstrip()
        return (
            text.rstrip() if self._attributes.get(after, 0) & api.LLAMA_TOKEN_ATTR_LSTRIP else text
        )

    def _as_characters(self, text: str, tokenize: Tokenize) -> Iterator[int]:
        """llama.cpp finds a user-defined token in any text, so the text is cut inside each."""
        found = self._marker.finditer(text)
        cuts = [each.start() + 1 for each in found if not self._attributes[each[0]] & _CONTROL]
        line_break = tokenize(b"\n", False)
        for start, stop in itertools.pairwise([0, *cuts, len(text)]):
            piece = text[start:stop].encode()
            # SentencePiece would put a space before the piece, so a line break stands there.
            led = tokenize(b"\n" + piece, False) if start else []
            is_apart = start and led[: len(line_break)] == line_break
            yield from led[len(line_break) :] if is_apart else tokenize(piece, False)


def unflagged(prompt: str) -> str:
    return prompt.replace(FLAG, "")


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. As a trie, it is as quick for 6,000 as for 6."""
    branches = []
    for first, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        rests = [text[1:] for text in group]
        following = f"(?:{_any_of(rests)}){'?' * ('' in rests)}" if any(rests) else ""
        branches.append(re.escape(first) + following)
    return "|".join(branches) or "(?!)"
