"""What the weights in effect make of a few fixed tokens, to tell when those weights change."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from llamaprefix.core.span import Blob

_NOISE = 1e-3


class Signature(NamedTuple):
    token: int
    logits: NDArray[np.float32]  # of that token alone; no other cell of the pool can move them
    state: bytes  # a hash of a short prefix's state, which also shows a change of queries or keys

    @classmethod
    def of(cls, token: int, logits: NDArray[np.float32], *saved: Blob | None) -> Signature:
        blobs = (blob.tobytes() for blob in saved if blob is not None)
        return cls(token, logits, xxhash.xxh3_128_digest(b"".join(blobs)))

    def has_logits(self, logits: NDArray[np.float32]) -> bool:
        return np.allclose(self.logits, np.nan_to_num(logits, neginf=0), rtol=0, atol=_NOISE)

    def matches(self, other: Signature) -> bool:
        return self.state == other.state and self.has_logits(other.logits)
