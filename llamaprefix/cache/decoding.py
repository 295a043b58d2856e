"""What the scheduler hands the manager to decode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from llamaprefix.core.branch import Branch, Handle
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.projector import Image
from llamaprefix.engine.protocol import Logits

NextTokens = Callable[[list[Logits]], list[Tokens]]


@dataclass(slots=True)
class Decoding:
    """One sequence's part of a batch."""

    branch: Branch
    handle: Handle
    start: int
    tokens: Tokens
    rows: int  # so many of the last tokens ask for logits
    is_draft: bool = False  # all tokens but the first are guesses
    image: Image | None = None  # that the tokens stand for
    stays_in_pool: bool = False
