"""Random weights for the layers of a tiny model, scaled so that every earlier token matters."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Weight = NDArray[np.float64]
Tensors = dict[str, Weight]
Rng = np.random.Generator

WIDTH, HEADS, KV_HEADS, HEAD = 64, 4, 2, 64
INNER, STATE, CONV, RANK = 2 * WIDTH, 16, 4, 8
FOCUS = 1.8  # sharper attention skips tokens; flatter attention forgets their order
GAIN = 2.0  # how far the context outweighs the last token


def linear(rng: Rng, rows: int, columns: int, gain: float = 1.0) -> Weight:
    return rng.normal(0, gain / columns**0.5, (rows, columns))


def inside(rng: Rng, rows: int, columns: int, gain: float = 1.0) -> Weight:
    """Neither reads nor writes channel 0 of the residual, which stands in for an output bias."""
    weight = linear(rng, rows, columns, gain)
    weight[0] = weight[:, 0] = 0
    return weight


def norms(*names: str) -> Tensors:
    return {f"{name}.weight": np.ones(WIDTH) for name in names}


def feed_forward(rng: Rng) -> Tensors:
    return {f"ffn_{name}.weight": inside(rng, WIDTH, WIDTH) for name in ("gate", "up", "down")}


def attention(
    rng: Rng,
    *,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    normed: bool = False,
    gated: bool = False,
) -> Tensors:
    tensors = {
        "attn_q.weight": inside(rng, heads * HEAD * (2 if gated else 1), WIDTH, FOCUS),
        "attn_k.weight": inside(rng, kv_heads * HEAD, WIDTH),
        "attn_v.weight": inside(rng, kv_heads * HEAD, WIDTH),
        "attn_output.weight": inside(rng, WIDTH, heads * HEAD, GAIN),
    }
    if normed:
        tensors |= {"attn_q_norm.weight": np.full(HEAD, FOCUS), "attn_k_norm.weight": np.ones(HEAD)}
    return tensors


def _decay(count: int) -> Weight:
    return -np.geomspace(1e-3, 1, count)  # the slowest spans the context


def _state_space(rng: Rng, mixed: int, heads: int) -> Tensors:
    return {
        "ssm_conv1d.weight": linear(rng, mixed, CONV),
        "ssm_dt.bias": np.full(heads, -2.0),
        "ssm_out.weight": inside(rng, WIDTH, INNER),
    }


def mamba(rng: Rng) -> Tensors:
    return _state_space(rng, INNER, INNER) | {
        "ssm_conv1d.bias": np.zeros(INNER),
        "ssm_in.weight": inside(rng, 2 * INNER, WIDTH),
        "ssm_x.weight": linear(rng, RANK + 2 * STATE, INNER),
        "ssm_dt.weight": linear(rng, INNER, RANK),
        "ssm_a": np.tile(_decay(STATE), (INNER, 1)),
        "ssm_d": np.ones(INNER),
    }


def mamba2(rng: Rng) -> Tensors:
    mixed = INNER + 2 * STATE
    return _state_space(rng, mixed, RANK) | {
        "ssm_conv1d.bias": np.zeros(mixed),
        "ssm_in.weight": inside(rng, INNER + mixed + RANK, WIDTH),
        "ssm_norm.weight": np.ones((1, INNER)),
        "ssm_a": _decay(RANK)[:, None],
        "ssm_d": np.ones((RANK, 1)),
    }


def delta_net(rng: Rng) -> Tensors:
    mixed = INNER + 2 * STATE
    return _state_space(rng, mixed, RANK) | {
        "attn_qkv.weight": inside(rng, mixed, WIDTH),
        "attn_gate.weight": inside(rng, INNER, WIDTH),
        "ssm_alpha.weight": inside(rng, RANK, WIDTH),
        "ssm_beta.weight": inside(rng, RANK, WIDTH),
        "ssm_norm.weight": np.ones(STATE),
        "ssm_a": _decay(RANK),
    }


def short_convolution(rng: Rng) -> Tensors:
    return {
        "shortconv.conv.weight": linear(rng, WIDTH, CONV),
        "shortconv.in_proj.weight": inside(rng, 3 * WIDTH, WIDTH),
        "shortconv.out_proj.weight": inside(rng, WIDTH, WIDTH),
    }
