"""All but the weights that shapes a model's state, for the key under which it is stored."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as api

from llamaprefix.engine.settings import original_context

_SETTINGS = (
    "attention_type",
    "flash_attn_type",
    "rope_freq_base",
    "rope_freq_scale",
    "rope_scaling_type",
    "type_k",
    "type_v",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_ext_factor",
    "yarn_orig_ctx",
)
_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING")
_KNOWN_AS = {
    "flash_attn_type": "flash_attn",
    "engine": "llama-cpp-python",
    "overrides": "kv_overrides",
}
KEY_TYPES = (api.GGML_TYPE_F16, api.GGML_TYPE_Q8_0, api.GGML_TYPE_Q4_0)
STATE_VERSION = api.LLAMA_STATE_SEQ_VERSION


def describe(
    ctx: api.llama_context_p,
    params: api.llama_context_params,
    overrides: Mapping[str, Any] | None,
    lora_scale: float | None,
    *,
    deterministic: bool,
    whole_sequences: bool,
) -> dict[str, Any]:
    original = original_context(api.llama_get_model(ctx))
    facts = {name: getattr(params, name) for name in _SETTINGS} | {
        "engine": [llama_cpp.__version__, STATE_VERSION, sys.byteorder],
        "environment": [os.environ.get(name) for name in _VARIABLES],
        "overrides": overrides or {},
        "lora_scale": lora_scale,
        "long_rope": 0 < original < api.llama_n_ctx(ctx),
        # Bits are the same only on the same kernels.
        "deterministic": deterministic and api.llama_print_system_info().decode(),
    }
    return facts | ({"whole_sequences": True} if whole_sequences else {})


def explain(ours: Mapping[str, Any], differences: Mapping[str, Any] | None) -> str:
    """How other state's facts differ from `ours`, in the names that a user sets them by."""
    if not differences:
        return "the weights, an adapter or an unusual setting differs"

    def told(name: str, value: Any) -> str:
        if name == "engine" and isinstance(value, list) and value:
            value = value[0]
        is_switch = name in ("flash_attn_type", "deterministic")
        return ascii(bool(value) if is_switch else value)[:60]

    return "; ".join(
        f"{_KNOWN_AS.get(name, ascii(name)[1:-1])} is {told(name, value)} there and "
        f"{told(name, ours.get(name))} here"
        for name, value in differences.items()
    )
