"""Turning sampled tokens into text, one at a time, until a stop string or a limit."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence
from typing import Literal

FinishReason = Literal["stop", "length"]
_EVERY_BYTE = frozenset(range(256))  # an empty stop string is found before any


class Reply:
    """The text of one generation. A token costs the same however long the reply has grown.

    `piece_of` gives a token's bytes, or None if the token ends a generation. The chunks that `add`
    and `finish` return always join to `text`. As in stock, a chunk is one token, a character that
    is split over tokens comes whole, and bytes that are not UTF-8 are dropped.
    """

    def __init__(
        self, piece_of: Callable[[int], bytes | None], stops: Sequence[bytes], max_tokens: int
    ) -> None:
        self.max_tokens = max_tokens
        self.n_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop: bytes | None = None  # the one that ended it
        self._piece_of = piece_of
        self._stops = stops
        self._openers = frozenset(stop[0] for stop in stops) if all(stops) else _EVERY_BYTE
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="ignore").decode
        self._chunks: list[str] = []
        self._held: list[bytes] = []  # pieces in which a stop string may have begun

    @property
    def text(self) -> str:
        return "".join(self._chunks)

    def add(self, token: int) -> list[str]:
        """Returns the chunks that are now certain to be part of the reply."""
        if (piece := self._piece_of(token)) is None:
            return self.finish("stop")
        self.n_tokens += 1
        is_last = self.n_tokens >= self.max_tokens
        if piece and not (self._held or is_last) and self._openers.isdisjoint(piece):
            chunks = [text] if (text := self._decode(piece)) else []  # most tokens
            self._chunks += chunks
            return chunks
        self._held.append(piece)
        count = len(self._held)
        if self._stops:
            held = b"".join(self._held)
            if found := [(at, stop) for stop in self._stops if (at := held.find(stop)) >= 0]:
                start, self.stop = min(found)
                self._cut_at(start)
                return self.finish("stop")
            count = self._count_within(len(held) - max(_overlap(held, s) for s in self._stops))
        return self.finish("length") if is_last else self._release(count)

    def finish(self, reason: FinishReason) -> list[str]:
        self.finish_reason = reason
        return self._release(len(self._held))

    def _count_within(self, n_bytes: int) -> int:
        """How many of the held pieces fit whole in `n_bytes`."""
        for count, piece in enumerate(self._held):
            if (n_bytes := n_bytes - len(piece)) < 0:
                return count
        return len(self._held)

    def _cut_at(self, n_bytes: int) -> None:
        count = self._count_within(n_bytes - 1)
        whole = self._held[:count]
        self._held = [*whole, self._held[count][: n_bytes - sum(map(len, whole))]]

    def _release(self, count: int) -> list[str]:
        pieces, self._held = self._held[:count], self._held[count:]
        return self._as_text(pieces)

    def _as_text(self, pieces: list[bytes]) -> list[str]:
        chunks = [text for piece in pieces if (text := self._decode(piece)) or not piece]
        self._chunks += chunks
        return chunks


def _overlap(text: bytes, stop: bytes) -> int:
    """The length of the longest end of `text` that `stop` starts with."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
