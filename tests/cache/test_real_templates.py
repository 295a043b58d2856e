"""The chat templates of real models, which `scripts/templates` takes from llama.cpp's source."""

import sys
from pathlib import Path

import numpy as np
import pytest

from llamaprefix.core.tokens import common_prefix
from tests.support import Chat, ask, text

FOLDER = Path(sys.prefix, "templates")
TEMPLATES = (
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "Qwen-QwQ-32B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-4.0",
    "LFM2.5-Instruct",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
)
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="run scripts/templates first")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kind", ["dense", "swa", "qwen35"])
@pytest.mark.sweep
def test_only_the_last_reply_is_decoded_again(load, kind, name):
    llm = load(kind, template=(FOLDER / f"{name}.jinja").read_text("utf-8"), n_ctx=2048)
    chat, before = Chat(llm, 1), None
    for turn in range(10):
        answer = chat.turn(10)
        prompt = np.array(answer.tokens[: answer.prompt_tokens])
        if before is not None:
            question = chat.messages[-4]["content"].encode()
            question_end = bytes(before.clip(max=255).tolist()).rindex(question) + len(question)
            shared = common_prefix(before, prompt)
            assert answer.cached >= (shared if kind == "dense" else min(shared, question_end))
        before = prompt
        chat.messages[-1] = {"role": "assistant", "content": f"<think>Hm.</think> {answer.text} "}
        ask(llm, text(turn, 20), max_tokens=1)
