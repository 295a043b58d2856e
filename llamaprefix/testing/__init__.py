"""Models and assertions for tests. A model is made on first use, and kept in a cache folder."""

from llamaprefix.testing.assertions import assert_decodes_at_most, assert_equals_cold
from llamaprefix.testing.scripted import scripted_model
from llamaprefix.testing.smol import smollm2
from llamaprefix.testing.tiny import KINDS, tiny_lora, tiny_model
from llamaprefix.testing.vision import tiny_vision_model

__all__ = [
    "KINDS",
    "assert_decodes_at_most",
    "assert_equals_cold",
    "scripted_model",
    "smollm2",
    "tiny_lora",
    "tiny_model",
    "tiny_vision_model",
]
