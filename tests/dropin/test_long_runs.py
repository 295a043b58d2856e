"""No text overflows the stack of llama.cpp's pre-tokenizers, and ordinary text keeps its tokens."""

import base64
import random
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from llamaprefix import ChatHandler, Llama, PromptError
from llamaprefix.engine.runs import Runs
from llamaprefix.testing import tiny_model, tiny_vision_model
from llamaprefix.testing.vocabulary import TOKENS
from tests.images import picture
from tests.support import QUIET, Stock, user, with_pre_tokenizer

SOURCE = Path(__file__).parents[2] / ".venv" / "llama.cpp"
UNITS = ("a", "A", " ", "\n", "7", "-", "中。", "a\u0301", "1½", "a ", "a-1", " \n", "\udcff")
PROGRAM = f"""
import sys, threading
from llamaprefix import Llama

def tokenize():
    for path in sys.argv[1:]:
        print(path, flush=True)
        llm = Llama(path, vocab_only=True, verbose=False)
        runs = (unit * (16_000 // len(unit)) for unit in {UNITS!a})
        assert sum(len(llm.tokenize(run.encode(errors="surrogateescape"))) for run in runs) > 16_000
    print("done")

threading.stack_size(4 * 2**20)  # half the usual
threading.Thread(target=tokenize).start()
"""


def vocabulary(folder, name):
    out = gguf.GGUFWriter(folder / f"{name}.gguf", "llama")
    out.add_tokenizer_model(name if name == "whitespace" else "gpt2")
    out.add_tokenizer_pre(name)
    out.add_token_list(list(TOKENS))
    out.add_token_merges(["ÿ ÿ"])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return folder / f"{name}.gguf"


def pre_tokenizers():
    """One name for each kind in llama.cpp's source, or without that the three known to crash."""
    if not SOURCE.exists():
        return ["tekken", "gpt-4o", "deepseek-llm"]
    code = (SOURCE / "src" / "llama-vocab.cpp").read_text()
    named = re.findall(r'tokenizer_pre == "([^"]+)"\) \{\s*pre_type = (\w+)', code)
    assert len(named) > 40
    return list({kind: name for name, kind in named}.values())


@pytest.mark.sweep
def test_no_pre_tokenizer_crashes_on_a_long_run(tmp_path):
    paths = [vocabulary(tmp_path, name) for name in pre_tokenizers()]
    ran = subprocess.run([sys.executable, "-c", PROGRAM, *paths], capture_output=True, text=True)
    assert ran.stdout.split()[-1] == "done", ran.stderr[-500:]


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_a_chat_with_a_long_run_is_answered(tmp_path, name):
    model = with_pre_tokenizer(tiny_model("recurrent"), name, tmp_path)
    llm = Llama(model, n_ctx=8192, **QUIET)
    reply = llm.create_chat_completion([user("a" * 6000)], max_tokens=1)
    assert llm.detokenize(llm.input_ids[: llm.n_tokens].tolist()).count(b"a" * 6000) == 1
    assert reply["usage"]["prompt_tokens"] > 6000
    for run in ("a", " "):
        with pytest.raises(PromptError, match="exceed context window"):
            llm.create_chat_completion([user(run * 100_000 + ".")])


def test_beside_an_image_a_long_run_is_refused_only_for_its_length(tmp_path):
    model, projector = tiny_vision_model()
    model = with_pre_tokenizer(model, "tekken", tmp_path)
    llm = Llama(model, chat_handler=ChatHandler(projector), **QUIET)
    image = {"type": "image_url", "image_url": picture(0)}
    with pytest.raises(PromptError, match="exceed context window"):
        llm.create_chat_completion([user([image, {"type": "text", "text": "a" * 100_000}])])


def test_what_real_users_send_is_not_cut():
    blob = base64.b64encode(random.Random(0).randbytes(300_000))
    table = ("|" + "-" * 2000 + "|\n").encode() + b" " * 900 + "很长的一句话。".encode() * 500
    assert Runs({"tokenizer.ggml.pre": "tekken"}).cut(blob + table) == [blob + table]


@pytest.mark.skipif(not SOURCE.exists(), reason="scripts/templates brings the vocabularies")
@pytest.mark.parametrize("name", ["deepseek-llm", "falcon", "command-r"])
def test_a_long_paragraph_without_spaces_is_cut_between_words(name):
    path = str(SOURCE / "models" / f"ggml-vocab-{name}.gguf")
    ours, stock = (kind(path, vocab_only=True, verbose=False) for kind in (Llama, Stock))
    text = "今天天气很好\uff0c我们去公园散步\uff01".encode() * 400
    assert len(Runs(ours.metadata).cut(text)) == 2
    assert ours.tokenize(text) == stock.tokenize(text)
