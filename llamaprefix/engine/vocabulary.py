"""A model's tokens and metadata: all that it takes to turn text into a prompt and back."""

from __future__ import annotations

import functools
import hashlib
import os
import weakref
from array import array
from collections.abc import Callable

import numpy as np
from cachetools import LRUCache
from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_cpp import llama_vocab_is_eog, llama_vocab_p
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamaprefix import forking
from llamaprefix.core.images import FIRST_ID, LAST_PLACED
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.runs import Runs
from llamaprefix.engine.segments import piece_of, safe_cuts, segments
from llamaprefix.engine.upstream import suppress_stdout_stderr
from llamaprefix.engine.validation import as_tokens

_LONG_BYTES = 512
_MEMO_BYTES, _ENTRY_BYTES = 16 * 1024**2, 400


Tokenize = Callable[[bytes, bool, bool], list[int]]  # takes the text, `add_bos` and `special`


class Vocabulary(LlamaTokenizer):
    """Stock's tokenizer, made safe after `close()`, for bad ids and for long runs of one character.

    Stock tokenizes a chat's whole history for every turn. This class remembers each namespace's
    segments, so a turn costs little more than what is new. Any thread may call it.
    """

    def __init__(self, llm: StockLlama, lifetime: Lifetime) -> None:
        super().__init__(llm)
        self.model = model = llm._model
        self.lifetime = lifetime
        self.metadata: dict[str, str] = llm.metadata
        self.size: int = llm.n_vocab()
        self.bos: int = llm.token_bos()
        self.eos: int = llm.token_eos()
        # What stock's `create_completion` puts round a text.
        first = self.bos if model.token_cls() == -1 else model.token_cls()
        last = self.eos if model.token_sep() == -1 else model.token_sep()
        self.opening = [first] if model.add_bos_token() and first != -1 else []
        self.closing = [last] if model.add_eos_token() or model.token_sep() != -1 else []
        self._runs = Runs(llm.metadata)
        self._pieces: tuple[dict[int, bytes], ...] = ({}, {})  # without and with special tokens
        self.piece_of_reply = functools.cache(functools.partial(_piece_of_reply, model.vocab))
        self._memo: LRUCache[tuple[str, bytes], array[int]] = LRUCache(
            _MEMO_BYTES, lambda ids: 4 * len(ids) + _ENTRY_BYTES
        )
        self._lock = forking.fork_safe_lock()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Load a GGUF file's vocabulary without its weights. It is freed when it is dropped."""
        with suppress_stdout_stderr(disable=False):  # stock warns of a context that is never used
            llm = StockLlama(os.fspath(path), vocab_only=True, verbose=False)
        vocabulary = cls(llm, Lifetime())
        weakref.finalize(vocabulary, llm.close)
        return vocabulary

    def tokenize(
        self, text: bytes, add_bos: bool = True, special: bool = True, namespace: str | None = None
    ) -> list[int]:
        """A long text's segments are remembered for `namespace`, unless that is None."""
        if special and type(text) is bytes and len(text) >= _LONG_BYTES:
            return self.lifetime.use(self._tokenize_long, text, add_bos, namespace)
        return self.lifetime.use(self._tokenize, text, add_bos, special)

    def prepare(self) -> None:
        """Read through the vocabulary now, so that the first long prompt doesn't."""
        self._cuts  # noqa: B018

    def forget(self, is_deleted: Callable[[str], bool] = lambda _: True) -> None:
        """Drop the remembered segments of those namespaces."""
        with self._lock:
            for key in [key for key in self._memo if is_deleted(key[0])]:
                del self._memo[key]

    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        text = self.lifetime.use(self._join, tokens, bool(special))
        return text[1:] if text[:1] == b" " and tokens[0] == self.bos else text

    def pieces_with(self, markers: frozenset[int]) -> Callable[[int], bytes | None]:
        """As `piece_of_reply`, but those control tokens have their text."""

        shown = {t: self._join([t], True) for t in markers if self.piece_of_reply(t) == b""}
        if not shown:
            return self.piece_of_reply
        return lambda token: shown.get(token) or self.piece_of_reply(token)

    def text(self, tokens: Tokens) -> str:
        return self.octets(tokens).decode(errors="replace")

    def octets(self, tokens: Tokens) -> bytes:
        parts = np.split(tokens, np.flatnonzero(tokens == LAST_PLACED))
        texts = (part[part < FIRST_ID].tolist() for part in parts)
        return b"[image]".join(self.detokenize(text, special=True) for text in texts)

    def turns(self, tokens: Tokens) -> list[bytes]:
        """The text between control tokens."""
        distinct = set(tokens[tokens < FIRST_ID].tolist())
        controls = [token for token in distinct if not self.detokenize([token])]
        first, *rest = np.split(tokens, np.flatnonzero(np.isin(tokens, controls)))
        return [self.octets(first), *(self.octets(part[1:]) for part in rest)]

    def ends_a_turn(self, tokens: Tokens) -> bool:
        distinct = set(tokens[tokens < FIRST_ID].tolist())
        return self.lifetime.use(lambda: None in map(self.piece_of_reply, distinct))

    @functools.cached_property
    def _cuts(self) -> frozenset[bytes]:
        return safe_cuts(self.model.vocab)

    def _join(self, tokens: list[int], special: bool) -> bytes:
        pieces = self._pieces[special]
        try:
            return b"".join(map(pieces.__getitem__, tokens))
        except KeyError:
            new = [token for token in tokens if token not in pieces]
            for token in set(as_tokens(new, self.size).tolist()):
                pieces[token] = piece_of(self.model.vocab, token, special)
            return b"".join(map(pieces.__getitem__, tokens))

    def _tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        tokenize: Tokenize = self.model.tokenize
        if not isinstance(text, bytes) or len(parts := self._runs.cut(text)) == 1:
            return tokenize(text, add_bos, special)
        ids = [token for part in parts for token in tokenize(part, False, special)]
        edges, n_before = tokenize(b"", add_bos, special), int(self.model.add_bos_token())
        return [*edges[:n_before], *ids, *edges[n_before:]]

    def _tokenize_long(self, text: bytes, add_bos: bool, namespace: str | None) -> list[int]:
        if not self._cuts or (add_bos and self.model.add_eos_token()):
            return self._tokenize(text, add_bos, True)
        ids = array("i", self.tokenize(b"") if add_bos else ())
        for segment in segments(text, self._cuts):
            ids += self._tokenize_segment(segment, namespace)
        return ids.tolist()

    def _tokenize_segment(self, segment: bytes, namespace: str | None) -> array[int]:
        key = (namespace or "", hashlib.sha256(segment).digest())
        with self._lock:
            ids = None if namespace is None else self._memo.get(key)
        if ids is None:
            ids = array("i", self._tokenize(segment, add_bos=False, special=True))
            if namespace is not None and len(ids) < _MEMO_BYTES // 8:
                with self._lock:
                    self._memo[key] = ids
        return ids


def _piece_of_reply(vocab: llama_vocab_p, token: int) -> bytes | None:
    """The bytes of a sampled token, or None if it ends the reply. The model must be in use."""
    return None if llama_vocab_is_eog(vocab, token) else piece_of(vocab, token, special=False)
