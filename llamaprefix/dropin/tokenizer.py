"""Stock's tokenizer, made safe after `close()`, for bad ids and for long runs, and made quicker.

Stock tokenizes a chat's whole history for every turn. Here that costs little more than what is new.
"""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable
from functools import cached_property

import numpy as np
from cachetools import LRUCache
from llama_cpp.llama import Llama as StockLlama
from llama_cpp.llama_cpp import llama_vocab_is_eog
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamaprefix import forking
from llamaprefix.core.images import FIRST_ID, LAST_PLACED
from llamaprefix.core.tokens import Tokens
from llamaprefix.dropin.lifetime import Lifetime
from llamaprefix.engine.runs import Runs
from llamaprefix.engine.segments import piece_of, safe_cuts, segments
from llamaprefix.engine.validation import as_tokens

LONG_BYTES = 512
_MEMO_BYTES, _ENTRY_BYTES = 16 * 1024**2, 400


class CheckedTokenizer(LlamaTokenizer):
    def __init__(self, llm: StockLlama, lifetime: Lifetime) -> None:
        super().__init__(llm)
        self._lifetime = lifetime
        self._n_vocab = llm.n_vocab()
        self._bos = llm.token_bos()
        self._runs = Runs(llm.metadata)
        self._pieces: tuple[dict[int, bytes], ...] = ({}, {})  # without and with special tokens
        self._reply_pieces: dict[int, bytes | None] = {}
        self._memo: LRUCache[tuple[str, bytes], array[int]] = LRUCache(
            _MEMO_BYTES, lambda ids: 4 * len(ids) + _ENTRY_BYTES
        )
        self._lock = forking.fork_safe_lock()

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._lifetime.use(self._tokenize, text, add_bos, special)

    def tokenize_long(self, text: bytes, add_bos: bool, namespace: str | None) -> list[int]:
        """As `tokenize`. Segments are remembered within `namespace`, unless that is None."""
        return self._lifetime.use(self._tokenize_long, text, add_bos, namespace)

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
        text = self._lifetime.use(self._join, tokens, bool(special))
        return text[1:] if text[:1] == b" " and tokens[0] == self._bos else text

    def piece_of_reply(self, token: int) -> bytes | None:
        """The bytes of a sampled token, or None if it ends the reply. The model must be in use."""
        if token not in self._reply_pieces:
            vocab = self._model.vocab
            is_end = llama_vocab_is_eog(vocab, token)
            self._reply_pieces[token] = None if is_end else piece_of(vocab, token, special=False)
        return self._reply_pieces[token]

    def pieces_with(self, markers: frozenset[int]) -> Callable[[int], bytes | None]:
        """As `piece_of_reply`, but those control tokens have their text."""

        def piece(token: int) -> bytes | None:
            plain = self.piece_of_reply(token)
            return self._join([token], True) if plain == b"" and token in markers else plain

        return piece if markers else self.piece_of_reply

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
        return self._lifetime.use(lambda: None in map(self.piece_of_reply, distinct))

    @cached_property
    def _cuts(self) -> frozenset[bytes]:
        return safe_cuts(self._model.vocab)

    def _join(self, tokens: list[int], special: bool) -> bytes:
        pieces = self._pieces[special]
        try:
            return b"".join(map(pieces.__getitem__, tokens))
        except KeyError:
            new = [token for token in tokens if token not in pieces]
            for token in set(as_tokens(new, self._n_vocab).tolist()):
                pieces[token] = piece_of(self._model.vocab, token, special)
            return b"".join(map(pieces.__getitem__, tokens))

    def _tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        tokenize: Callable[[bytes, bool, bool], list[int]] = self._model.tokenize
        if not isinstance(text, bytes) or len(parts := self._runs.cut(text)) == 1:
            return tokenize(text, add_bos, special)
        ids = [token for part in parts for token in tokenize(part, False, special)]
        edges, n_before = tokenize(b"", add_bos, special), int(self._model.add_bos_token())
        return [*edges[:n_before], *ids, *edges[n_before:]]

    def _tokenize_long(self, text: bytes, add_bos: bool, namespace: str | None) -> list[int]:
        if not self._cuts or (add_bos and self._model.add_eos_token()):
            return self.tokenize(text, add_bos)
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
