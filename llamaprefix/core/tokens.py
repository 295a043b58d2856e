"""Token lists as numpy arrays."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
NO_TOKENS: Tokens = np.empty(0, np.int32)


def common_prefix(a: Tokens, b: Tokens) -> int:
    """How many leading tokens the two have in common."""
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
