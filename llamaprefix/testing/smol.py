"""SmolLM2-Instruct (Hugging Face, Apache-2.0) as a Q8_0 GGUF, converted without torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaprefix.testing.files import cached_gguf

Weights = dict[str, NDArray[np.float32]]


def smollm2(size: Literal["135M", "360M", "1.7B"] = "135M") -> Path:
    """The path of a real chat model. The smallest has 145 MB, and its first call downloads 270."""
    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"

    def convert(out: gguf.GGUFWriter) -> None:
        add_tokenizer(out, repository)
        add_llama(out, read_json(repository, "config.json"), read_weights(repository))

    return cached_gguf(f"smollm2-{size.lower()}-instruct-q8_0", "llama", convert)


def read_json(repository: str, name: str) -> Any:
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def read_weights(repository: str) -> Weights:
    import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that the weights are stored in)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(repository, "model.safetensors"))
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def add_llama(out: gguf.GGUFWriter, config: Any, weights: Weights) -> None:
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(float(config["rope_theta"]))
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, weight in weights.items():
        if "q_proj" in name:
            weight = _pair_rope_halves(weight, config["num_attention_heads"])
        elif "k_proj" in name:
            weight = _pair_rope_halves(weight, config["num_key_value_heads"])
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target is not None
        if weight.ndim == 2:
            out.add_tensor(target, gguf.quantize(weight, q8), raw_dtype=q8)
        else:
            out.add_tensor(target, weight)


def add_tokenizer(out: gguf.GGUFWriter, repository: str) -> None:
    tokenizer = read_json(repository, "tokenizer.json")
    settings = read_json(repository, "tokenizer_config.json")
    added, merges = tokenizer["added_tokens"], tokenizer["model"]["merges"]
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    control = {token["id"] for token in added if token["special"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types(
        [kinds.CONTROL if token in control else kinds.NORMAL for token in range(len(vocabulary))]
    )
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    out.add_bos_token_id(vocabulary[settings["bos_token"]])
    out.add_eos_token_id(vocabulary[settings["eos_token"]])
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])


def _pair_rope_halves(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
