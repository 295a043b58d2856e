"""SmolVLM-256M-Instruct (Hugging Face, Apache-2.0) and its projector, converted without torch."""

from __future__ import annotations

from pathlib import Path

import gguf
import numpy as np

from llamaprefix.testing.files import cached_gguf
from llamaprefix.testing.smol import add_llama, add_tokenizer, read_json, read_weights

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512  # its own 2,048 would cut an image into 17 tiles


def smolvlm() -> tuple[Path, Path]:
    model = cached_gguf("smolvlm-256m-instruct-q8_0", "llama", _text)
    return model, cached_gguf("smolvlm-256m-instruct-projector", "clip", _projector)


def _is_visual(name: str) -> bool:
    return "vision_model" in name or "connector" in name


def _text(out: gguf.GGUFWriter) -> None:
    weights = read_weights(REPOSITORY).items()
    own = {name.replace("text_model.", ""): each for name, each in weights if not _is_visual(name)}
    add_tokenizer(out, REPOSITORY)
    add_llama(out, read_json(REPOSITORY, "config.json")["text_config"], own)


def _projector(out: gguf.GGUFWriter) -> None:
    config, weights = read_json(REPOSITORY, "config.json"), read_weights(REPOSITORY)
    vision = config["vision_config"]
    first_layer = "model.vision_model.encoder.layers.{}.mlp.fc1.bias"
    layers = sum(first_layer.format(number) in weights for number in range(99))
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("idefics3")
    out.add_vision_projector_scale_factor(config["scale_factor"])
    out.add_vision_image_size(vision["image_size"])
    out.add_vision_preproc_image_size(SIDE)
    out.add_vision_patch_size(vision["patch_size"])
    out.add_vision_embedding_length(vision["hidden_size"])
    out.add_vision_feed_forward_length(len(weights[first_layer.format(0)]))
    out.add_vision_projection_dim(config["text_config"]["hidden_size"])
    out.add_vision_block_count(layers)
    out.add_vision_head_count(vision["num_attention_heads"])
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_use_gelu(True)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    for name, weight in weights.items():
        if _is_visual(name):
            target = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert target is not None
            is_matrix = weight.ndim == 2 and "embedding" not in name
            out.add_tensor(target, weight.astype(np.float16) if is_matrix else weight)
