"""The engine settings under which logits don't depend on how a prompt was split into batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def arguments(model_path: str, given: Mapping[str, Any]) -> dict[str, Any]:
    return {"flash_attn": True, "n_ubatch": 1}
