"""Models for tests and demos. Each is made on first use and kept in the user's cache folder."""

from llamaprefix.testing.smol import smollm2
from llamaprefix.testing.tiny import KINDS, tiny_lora, tiny_model

__all__ = ["KINDS", "smollm2", "tiny_lora", "tiny_model"]
