"""The vocabulary of our test models, in which token n is byte n."""

from __future__ import annotations

from collections.abc import Mapping

import gguf

BOS, EOS = "<|endoftext|>", "<|im_end|>"

_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_STAND_INS = iter(range(256, 512))
_BYTES = [chr(byte if byte in _VISIBLE else next(_STAND_INS)) for byte in range(256)]

# By their spelling in the file. One merge is required, and UTF-8 never holds byte 0xFF.
TOKENS = (
    dict.fromkeys(_BYTES, gguf.TokenType.NORMAL)
    | dict.fromkeys((BOS, "<|im_start|>", EOS), gguf.TokenType.CONTROL)
    | {"ÿÿ": gguf.TokenType.NORMAL}
)


def spelling(text: str) -> str:
    """Of an ordinary token with that text, in GPT-2's alphabet for bytes."""
    return "".join(_BYTES[byte] for byte in text.encode())


def add_vocabulary(
    out: gguf.GGUFWriter,
    chat_template: str,
    tokens: Mapping[str, gguf.TokenType] = TOKENS,
    eos: str = EOS,
) -> None:
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(list(tokens))
    out.add_token_merges(["ÿ ÿ"])
    out.add_token_types(list(tokens.values()))
    out.add_bos_token_id(list(tokens).index(BOS))
    out.add_eos_token_id(list(tokens).index(eos))
    out.add_add_bos_token(False)
    out.add_chat_template(chat_template)
