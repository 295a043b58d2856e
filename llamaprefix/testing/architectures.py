"""The metadata and the two layers of each architecture that a tiny model can have."""

from __future__ import annotations

from collections.abc import Callable

import gguf
import numpy as np

from llamaprefix.testing import layers
from llamaprefix.testing.layers import HEAD, HEADS, KV_HEADS, WIDTH, Rng, Tensors

WINDOW = 32


def _declare_attention(
    out: gguf.GGUFWriter, heads: int = HEADS, kv_heads: int | list[int] = KV_HEADS
) -> None:
    out.add_feed_forward_length(WIDTH)
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)


def _declare_state(out: gguf.GGUFWriter, groups: int) -> None:
    out.add_ssm_conv_kernel(layers.CONV)
    out.add_ssm_inner_size(layers.INNER)
    out.add_ssm_state_size(layers.STATE)
    out.add_ssm_time_step_rank(layers.RANK)
    out.add_ssm_group_count(groups)


def _blocks(rng: Rng, *mixers: Tensors, norm: str = "ffn_norm") -> list[Tensors]:
    return [mixer | layers.feed_forward(rng) | layers.norms("attn_norm", norm) for mixer in mixers]


def _llama(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out)
    return _blocks(rng, layers.attention(rng), layers.attention(rng))


def _qwen3(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out)
    return _blocks(rng, layers.attention(rng, normed=True), layers.attention(rng, normed=True))


def _qwen2vl(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out, heads=1, kv_heads=1)  # its heads must add up to the width
    out.add_rope_dimension_sections([8, 12, 12, 0])
    return _blocks(rng, *(layers.attention(rng, heads=1, kv_heads=1) for _ in range(2)))


def _gemma3(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    out.add_sliding_window(WINDOW)
    out.add_sliding_window_pattern(2)  # layer 0 slides, layer 1 sees everything
    after = [
        layers.norms("post_ffw_norm") | {"post_attention_norm.weight": np.full(WIDTH, gain)}
        for gain in (1.0, layers.GAIN)
    ]
    return [block | norms for block, norms in zip(_qwen3(out, rng), after, strict=True)]


def _mamba(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_state(out, groups=0)
    return [layers.mamba(rng) | layers.norms("attn_norm") for _ in range(2)]


def _granite_hybrid(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out, kv_heads=[0, KV_HEADS])
    _declare_state(out, groups=1)
    return _blocks(rng, layers.mamba2(rng), layers.attention(rng))


def _lfm2(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out, heads=1, kv_heads=[0, 1])  # its heads must add up to the width
    out.add_shortconv_l_cache(layers.CONV)
    attention = layers.attention(rng, heads=1, kv_heads=1, normed=True)
    return _blocks(rng, layers.short_convolution(rng), attention)


def _qwen35(out: gguf.GGUFWriter, rng: Rng) -> list[Tensors]:
    _declare_attention(out)
    _declare_state(out, groups=1)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_full_attention_interval(2)
    attention = layers.attention(rng, normed=True, gated=True)
    return _blocks(rng, layers.delta_net(rng), attention, norm="post_attention_norm")


ARCHITECTURES: dict[str, Callable[[gguf.GGUFWriter, Rng], list[Tensors]]] = {
    "llama": _llama,
    "qwen3": _qwen3,
    "qwen2vl": _qwen2vl,
    "gemma3": _gemma3,
    "mamba": _mamba,
    "granitehybrid": _granite_hybrid,
    "lfm2": _lfm2,
    "qwen35": _qwen35,
}
