"""The parts that tokenizing and detokenizing can be split into.

llama.cpp first finds the special tokens, and then tokenizes what lies between them piece by
piece. So just before a special token that no other can overlap, the two sides are independent.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator

from llama_cpp import llama_cpp as api

_SPECIAL = (
    api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_USER_DEFINED | api.LLAMA_TOKEN_ATTR_UNKNOWN
)
_MARKUP = re.compile(rb"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
_LEAST_BYTES = 256
_UsualPiece = ctypes.c_char * 32


def safe_cuts(vocab: api.llama_vocab_p) -> frozenset[bytes]:
    """The special tokens before which any text may be cut."""
    if api.llama_vocab_type(vocab) not in (api.LLAMA_VOCAB_TYPE_SPM, api.LLAMA_VOCAB_TYPE_BPE):
        return frozenset()
    specials = [
        (api.llama_vocab_get_text(vocab, token), attributes)
        for token in range(api.llama_vocab_n_tokens(vocab))
        if (attributes := api.llama_vocab_get_attr(vocab, token)) & _SPECIAL
    ]
    starts = {text[:n] for text, _ in specials for n in range(1, len(text) + 1)}
    ends = {text[n:] for text, _ in specials for n in range(len(text))}
    inside = {found for text, _ in specials for found in _MARKUP.findall(text) if found != text}
    eats_space = {text for text, attributes in specials if attributes & api.LLAMA_TOKEN_ATTR_LSTRIP}
    return frozenset(
        text
        for text, _ in specials
        if _MARKUP.fullmatch(text)
        and not any(text[:n] in ends or text[n:] in starts for n in range(1, len(text)))
    ).difference(inside, eats_space)


def segments(text: bytes, cuts: frozenset[bytes]) -> Iterator[bytes]:
    """A text that goes on from another has the same segments, but for the other's last."""
    start, position = 0, _LEAST_BYTES
    while found := _MARKUP.search(text, position):
        position = found.end()
        if found[0] in cuts:
            yield text[start : found.start()]
            start, position = found.start(), found.start() + _LEAST_BYTES
    yield text[start:]


def piece_of(vocab: api.llama_vocab_p, token: int, special: bool) -> bytes:
    """Stock asks for 32 bytes, and returns what its buffer held before if the piece is longer."""
    piece = _UsualPiece()
    size = api.llama_token_to_piece(vocab, token, piece, len(piece), 0, special)
    if size < 0:
        piece = ctypes.create_string_buffer(-size)
        size = api.llama_token_to_piece(vocab, token, piece, len(piece), 0, special)
    return piece.raw[:size]
