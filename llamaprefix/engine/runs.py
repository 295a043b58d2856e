"""Cutting text so that llama.cpp's pre-tokenizers can't overflow the stack.

Most of them are `std::regex` patterns, which recurse once for each character of a match, and some
take quadratic time in one. A match is made of a few *runs*: characters of one class in a row. So
only a text with a very long run is cut, and any other keeps stock's tokens.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

LONGEST_RUN, LONGEST_SPACE = 4096, 1024  # characters; the second is for digits too
_MARGIN = 128  # no cut comes so near the end of a run, where a special token may begin

_CLASSES = {
    r"[A-Za-z\x80-\U0010ffff]": LONGEST_RUN,
    r"[0-9\x80-\U0010ffff]": LONGEST_RUN,
    r"[\W_\U00010000-\U0010ffff]": LONGEST_RUN,
    r"\s": LONGEST_SPACE,
    r"\d": LONGEST_SPACE,
}
_WIDER_CLASS = {  # of the pre-tokenizers whose matches go across those classes
    **dict.fromkeys(("bloom", "gpt3-finnish", "poro-chat", "viking", "whitespace"), r"[^ \n]"),
    "exaone-moe": r"[ A-Za-z\x80-\U0010ffff]",
}
# llama.cpp has loops of its own for these, which take any text.
_HAND_WRITTEN = ("gemma4", "gpt-2", "llama-bpe", "llama3", "qwen2", "qwen35")
_WORD_END = re.compile(r".*[^\W\d_](?=[^\w|>\]\uff5c\u2581])", re.DOTALL)
_TAG_START = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")


class Runs:
    """Where one vocabulary's text must be cut, by the metadata of its model."""

    def __init__(self, metadata: Mapping[str, str]) -> None:
        name = metadata.get("tokenizer.ggml.pre", "")
        classes = _CLASSES | ({_WIDER_CLASS[name]: LONGEST_RUN} if name in _WIDER_CLASS else {})
        is_bpe = metadata.get("tokenizer.ggml.model") not in ("llama", "bert", "t5", "rwkv")
        self._patterns = {
            re.compile(f"(?<!{each}){each}{{{most + _MARGIN},}}"): most
            for each, most in classes.items()
            if is_bpe and name not in _HAND_WRITTEN
        }

    def cut(self, octets: bytes) -> list[bytes]:
        if len(octets) < LONGEST_SPACE or not self._patterns:
            return [octets]
        text, cuts = octets.decode(errors="surrogateescape"), set()
        for pattern, most in self._patterns.items():
            for run in pattern.finditer(text):
                position = run.start()
                while run.end() - position >= most + _MARGIN:
                    position = _best_cut(text, position + most // 2, position + most)
                    cuts.add(position)
        edges = itertools.pairwise([0, *sorted(cuts), len(text)])
        return [text[start:stop].encode(errors="surrogateescape") for start, stop in edges]


def _best_cut(text: str, first: int, last: int) -> int:
    """After a word if there is one, where the tokens are the same as without a cut."""
    position = word.end() if (word := _WORD_END.match(text, first, last)) else last
    tag = _TAG_START.search(text, position - _MARGIN, position)
    return tag.start() if tag else position
