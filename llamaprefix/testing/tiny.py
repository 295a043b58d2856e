"""Seeded random-weight F32 models, under a megabyte each.

Token n is byte n. Replies are printable ASCII, and the logits depend on every earlier token.
"""

from __future__ import annotations

from pathlib import Path

import gguf
import numpy as np

from llamaprefix.errors import ConfigError
from llamaprefix.testing import layers
from llamaprefix.testing.architectures import ARCHITECTURES
from llamaprefix.testing.files import add_tensors, cached_gguf, tiny_name
from llamaprefix.testing.layers import WIDTH, Tensors
from llamaprefix.testing.vocabulary import EOS, TOKENS, add_vocabulary

_ARCHITECTURE_OF = {
    "dense": "llama",
    "swa": "gemma3",
    "recurrent": "mamba",
    "hybrid": "granitehybrid",
}
KINDS = tuple(_ARCHITECTURE_OF)

_EOS, _VOCAB = list(TOKENS).index(EOS), len(TOKENS)
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + (m['content'] or '') "
    "+ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def tiny_model(kind: str = "dense", *, seed: int = 0, chat_template: str = _CHATML) -> Path:
    """The path of a tiny model. `kind` is one of `KINDS`, or an architecture such as "qwen35"."""
    architecture = _ARCHITECTURE_OF.get(kind, kind)
    if architecture not in ARCHITECTURES:
        choices = ", ".join([*KINDS, *ARCHITECTURES])
        raise ConfigError(f"there is no tiny model of kind {kind!r}; choose from {choices}")

    def fill(out: gguf.GGUFWriter) -> None:
        rng = np.random.default_rng(seed)
        blocks = ARCHITECTURES[architecture](out, rng)
        out.add_context_length(8192)
        out.add_embedding_length(WIDTH)
        out.add_block_count(len(blocks))
        out.add_layer_norm_rms_eps(1e-5)
        add_vocabulary(out, chat_template)
        add_tensors(out, _ends(rng, architecture))
        for index, block in enumerate(blocks):
            add_tensors(out, block, f"blk.{index}.")

    return cached_gguf(tiny_name(architecture, seed, chat_template), architecture, fill)


def tiny_lora(*, seed: int = 0) -> Path:
    """The path of an adapter for the dense tiny model that changes its keys and values."""

    def fill(out: gguf.GGUFWriter) -> None:
        rng = np.random.default_rng([seed, 1])
        out.add_type(gguf.GGUFType.ADAPTER)
        out.add_string(gguf.Keys.Adapter.TYPE, "lora")
        out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, layers.RANK)
        for name in (f"blk.{index}.attn_{part}.weight." for index in range(2) for part in "kv"):
            down = layers.inside(rng, layers.RANK, WIDTH)
            up = layers.inside(rng, layers.KV_HEADS * layers.HEAD, layers.RANK, 0.5)
            add_tensors(out, {"lora_a": down, "lora_b": up}, name)

    return cached_gguf(tiny_name("lora", seed), "llama", fill)


def _ends(rng: layers.Rng, architecture: str) -> Tensors:
    """The embedding, and an output head that speaks only printable ASCII."""
    embedding = rng.normal(size=(_VOCAB, WIDTH))
    embedding[:, 0] = 1
    head = layers.linear(rng, _VOCAB, WIDTH, 3.0)
    head[:, 0] = 0
    head[_EOS] *= 0.6
    unspoken = [token for token in range(_VOCAB) if not 32 <= token < 127 and token != _EOS]
    head[unspoken] = 0
    head[unspoken, 0] = -50
    return {
        "token_embd.weight": embedding / WIDTH**0.5 if architecture == "gemma3" else embedding,
        "output.weight": head,
    } | layers.norms("token_embd_norm" if architecture == "lfm2" else "output_norm")
