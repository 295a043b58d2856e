"""Tiny vision models: a tiny model, and a projector with one layer of random weights."""

from __future__ import annotations

from pathlib import Path

import gguf
import numpy as np

from llamaprefix.testing.files import add_tensors, cached_gguf, tiny_name
from llamaprefix.testing.layers import WIDTH, Rng, Tensors, Weight, linear
from llamaprefix.testing.tiny import tiny_model

_PATCH, _SIDE, _INNER = 4, 32, 16
_WITH_PARTS = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}"
    "{% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for part in m['content'] or () %}{{ part['text'] }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def tiny_vision_model(kind: str = "dense", *, seed: int = 0) -> tuple[Path, Path]:
    """The paths of a model and of its projector, which `seed` changes.

    `kind` is as for `tiny_model`, and "qwen2vl" and "qwen35" have M-RoPE. An image takes a cell for
    each 8 by 8 pixels. On "swa" it takes 16, which attend to each other both ways, as Gemma's do.
    """
    is_gemma = kind in ("swa", "gemma3")

    def fill(out: gguf.GGUFWriter) -> None:
        out.add_clip_has_vision_encoder(True)
        out.add_clip_projector_type("gemma3" if is_gemma else "qwen2vl_merger")
        out.add_vision_projector_scale_factor(2)
        out.add_vision_image_size(_SIDE)
        out.add_vision_patch_size(_PATCH)
        out.add_vision_embedding_length(_INNER)
        out.add_vision_feed_forward_length(2 * _INNER)
        out.add_vision_projection_dim(WIDTH)
        out.add_vision_block_count(1)
        out.add_vision_head_count(1)
        out.add_vision_attention_layernorm_eps(1e-6)
        out.add_vision_image_mean([0.5] * 3)
        out.add_vision_image_std([0.5] * 3)
        rng = np.random.default_rng([seed, 2])
        add_tensors(out, (_gemma if is_gemma else _qwen)(rng))
        add_tensors(out, _layer(rng), "v.blk.0.")

    projector = cached_gguf(tiny_name("projector", is_gemma, seed), "clip", fill)
    return tiny_model(kind, chat_template=_WITH_PARTS), projector


def _layer(rng: Rng) -> Tensors:
    square = [f"attn_{name}" for name in ("q", "k", "v", "out")]
    weights = {name: linear(rng, _INNER, _INNER) for name in square}
    weights["ffn_up"] = linear(rng, 2 * _INNER, _INNER)
    weights["ffn_down"] = linear(rng, _INNER, 2 * _INNER)
    weights |= dict.fromkeys(("ln1", "ln2"), np.ones(_INNER))
    biases = {f"{name}.bias": np.zeros(len(weight)) for name, weight in weights.items()}
    return {f"{name}.weight": weight for name, weight in weights.items()} | biases


def _patches(rng: Rng) -> Weight:
    return linear(rng, _INNER, 3 * _PATCH**2, 2.0).reshape(_INNER, 3, _PATCH, _PATCH)


def _qwen(rng: Rng) -> Tensors:
    return {
        "v.patch_embd.weight": _patches(rng),
        "v.patch_embd.weight.1": _patches(rng),
        "mm.0.weight": linear(rng, WIDTH, 4 * _INNER),
        "mm.0.bias": np.zeros(WIDTH),
        "mm.2.weight": linear(rng, WIDTH, WIDTH),
        "mm.2.bias": np.zeros(WIDTH),
    }


def _gemma(rng: Rng) -> Tensors:
    return {
        "v.patch_embd.weight": _patches(rng),
        "v.position_embd.weight": linear(rng, (_SIDE // _PATCH) ** 2, _INNER),
        "mm.soft_emb_norm.weight": np.ones(_INNER),
        "mm.input_projection.weight": linear(rng, _INNER, WIDTH, 2.0),
    }
