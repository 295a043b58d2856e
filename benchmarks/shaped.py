"""Random Q4_0 models in the shape of real ones, on Llama 3's vocabulary. They are for timing only.

Such a model speaks only lower-case words and never stops, so a reply has the length that was asked
for, and tokenizes back to the same tokens.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from llamaprefix.testing.files import cached_gguf

VOCABULARY = Path(sys.prefix, "vocabulary.gguf")  # where scripts/templates puts it


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    architecture: str = "llama"
    head: int = 0  # its width, unless the heads add up to the model's


SHAPES = {
    "toy": Shape(2, 256, 4, 2, 512),
    "135m": Shape(30, 576, 9, 3, 1536),  # SmolLM2-135M
    "hybrid-350m": Shape(16, 1024, 16, 8, 4608, "lfm2"),  # LFM2-350M
    "swa-270m": Shape(18, 640, 4, 1, 2048, "gemma3", head=256),  # Gemma 3 270M
    "1b": Shape(16, 2048, 32, 8, 8192),  # Llama 3.2 1B
    "8b": Shape(32, 4096, 32, 8, 14336),  # Llama 3.1 8B
}

_TEMPLATE = (
    "{% for m in messages %}{{ '<|start_header_id|>' + m['role'] + '<|end_header_id|>\n\n' "
    "+ m['content'] + '<|eot_id|>' }}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_LFM2_ATTENDS = (2, 5, 8, 10, 12, 14)  # its other layers are short convolutions
_GEMMA_WINDOW = 512  # of five layers in six
_BOS, _EOS = 128000, 128009
_BLOCK, _BLOCK_BYTES = 32, 18  # of Q4_0: an F16 scale, and 32 weights of four bits
_NIBBLE_SPREAD = 4.3  # the standard deviation of a weight from -7 to 7


def shaped_model(name: str) -> Path:
    shape = SHAPES[name]
    return cached_gguf(f"shaped-{name}-1", shape.architecture, lambda out: _fill(out, shape))


def _fill(out: gguf.GGUFWriter, shape: Shape) -> None:
    width, inner, rng = shape.width, shape.feed_forward, np.random.default_rng(0)
    low, high = rng.integers(1, 16, (2, 1 << 21, _BLOCK_BYTES), np.uint8)
    noise = low | high << 4

    def matrix(name: str, rows: int, columns: int, spread: float = 0, zeros: Any = ()) -> None:
        blocks = np.resize(noise[rng.integers(1 << 19) :], (rows * columns // _BLOCK, _BLOCK_BYTES))
        scale = (spread or columns**-0.5) / _NIBBLE_SPREAD
        blocks[:, :2] = np.array([scale], np.float16).view(np.uint8)
        by_row = blocks.reshape(rows, -1)
        by_row[list(zeros)] = 0
        out.add_tensor(f"{name}.weight", by_row, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    is_hybrid, head = shape.architecture == "lfm2", shape.head or width // shape.heads
    attends = [not is_hybrid or layer in _LFM2_ATTENDS for layer in range(shape.layers)]
    norms = dict.fromkeys(["attn_norm", "ffn_norm"], width)
    if is_hybrid:
        out.add_shortconv_l_cache(3)
    elif shape.architecture == "gemma3":
        out.add_sliding_window(_GEMMA_WINDOW)
        out.add_key_length(head)
        out.add_value_length(head)
        norms |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], width)
    out.add_block_count(shape.layers)
    out.add_context_length(131072)
    out.add_embedding_length(width)
    out.add_feed_forward_length(inner)
    out.add_head_count(shape.heads)
    out.add_head_count_kv([shape.kv_heads * a for a in attends] if is_hybrid else shape.kv_heads)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_freq_base(500000.0)
    tokens = _add_vocabulary(out)
    unspoken = (n for n, token in enumerate(tokens) if not re.fullmatch("Ġ[a-z]{3,9}", token))
    matrix("token_embd", len(tokens), width, spread=1.0)
    matrix("output", len(tokens), width, spread=2 * width**-0.5, zeros=unspoken)
    last_norm = "token_embd_norm" if is_hybrid else "output_norm"
    out.add_tensor(f"{last_norm}.weight", np.ones(width, np.float32))

    queries, keys = head * shape.heads, head * shape.kv_heads
    attention = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    attention |= {"attn_output": (width, queries)}
    convolution = {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
    feed_forward = {
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    head_norms = {} if shape.architecture == "llama" else {"attn_q_norm": head, "attn_k_norm": head}
    for layer, has_attention in enumerate(attends):
        for norm, length in (norms | (head_norms if has_attention else {})).items():
            out.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(length, np.float32))
        if not has_attention:
            taps = rng.normal(0, 0.5, (width, 3)).astype(np.float32)
            out.add_tensor(f"blk.{layer}.shortconv.conv.weight", taps)
        for part, size in ((attention if has_attention else convolution) | feed_forward).items():
            matrix(f"blk.{layer}.{part}", *size)


def _add_vocabulary(out: gguf.GGUFWriter) -> list[str]:
    fields = gguf.GGUFReader(VOCABULARY).fields
    tokens: list[str] = fields["tokenizer.ggml.tokens"].contents()
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("llama-bpe")
    out.add_token_list(tokens)
    out.add_token_types(fields["tokenizer.ggml.token_type"].contents())
    out.add_token_merges(fields["tokenizer.ggml.merges"].contents())
    out.add_bos_token_id(_BOS)
    out.add_eos_token_id(_EOS)
    out.add_add_bos_token(False)
    out.add_chat_template(_TEMPLATE)
    return tokens
