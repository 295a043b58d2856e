"""Real frameworks, after the one-line change that docs/frameworks.md shows.

Each runs in a process of its own, since `install()` changes `llama_cpp` for good.
"""

import json
import subprocess
import sys

import pytest

from llamaprefix.testing import tiny_model
from tests.support import optional

# Each program defines say(text), which sends one user's chat so far.
PROGRAMS = {
    "langchain_community": """
llamaprefix.install()
from langchain_community.chat_models import ChatLlamaCpp
model = ChatLlamaCpp(model_path=MODEL, n_ctx=2048, max_tokens=4, verbose=False)
say = lambda chat: model.invoke(chat)
""",
    "llama_index.llms.llama_cpp": """
llamaprefix.install()
from llama_index.core.llms import ChatMessage
from llama_index.llms.llama_cpp import LlamaCPP
model = LlamaCPP(model_path=MODEL, context_window=2048, max_new_tokens=4, verbose=False)
say = lambda chat: model.chat([ChatMessage(**message) for message in chat])
""",
    "outlines": """
import outlines
from typing import Literal
model = outlines.from_llamacpp(llamaprefix.Llama(MODEL, n_ctx=2048, verbose=False))
def say(chat):
    assert model(outlines.inputs.Chat(chat), Literal["yes", "no"]) in ("yes", "no")
""",
    "instructor": """
import instructor, pydantic
from typing import Literal
class Answer(pydantic.BaseModel):
    word: Literal["yes", "no"]
llm = llamaprefix.Llama(MODEL, n_ctx=2048, verbose=False)
mode = instructor.Mode.JSON_SCHEMA
create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=mode)
grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(Answer.model_json_schema()))
def say(chat):
    assert create(messages=chat, response_model=Answer, grammar=grammar).word in ("yes", "no")
""",
    "llama_cpp.server.app": """
llamaprefix.install()
from fastapi.testclient import TestClient
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
client = TestClient(create_app(Settings(model=MODEL, n_ctx=2048, verbose=False)))
def say(chat):
    client.post("/v1/chat/completions", json={"messages": chat, "max_tokens": 4}).raise_for_status()
""",
}
HARNESS = """
import json, sys
import llama_cpp, llamaprefix
from tests.support import Meter, user, words
MODEL = sys.argv[1]
{program}
chats, decoded = [[user(words(seed, 800))] for seed in (1, 2)], []
for turn in range(2):
    for chat in chats:
        with Meter() as meter:
            say([dict(message) for message in chat])
        decoded.append(meter.decoded - meter.ahead)
        chat += [dict(role="assistant", content="Yes."), user("And then?")]
print(json.dumps(decoded))
"""
GUIDANCE = """
import json, sys
import guidance, llama_cpp, llamaprefix
from tests.support import QUIET, words

def story(llm, between):
    texts = []
    for seed in range(10):
        texts.append(llm(words(seed % 2, 300), max_tokens=3, temperature=0)["choices"][0]["text"])
        lm = guidance.models.LlamaCpp(llm, echo=False) + words(seed, 200)
        for _ in range(2):
            lm += guidance.gen("text", max_tokens=8, temperature=0)
            texts.append(lm["text"])
            between()
    return texts

model, directory = sys.argv[1:]
ours = llamaprefix.Llama(model, n_ctx=1024, prefix_cache={"directory": directory}, **QUIET)
theirs = llama_cpp.Llama(model, n_ctx=1024, **QUIET)
texts = story(ours, ours.prefix_cache.flush), story(theirs, lambda: None)
print(json.dumps([*texts, ours.prefix_cache.stats().cached_tokens]))
"""


def test_guidance_drives_the_context_beside_the_cache_as_it_does_stocks(request, tmp_path):
    optional("guidance", load=False)
    command = [sys.executable, "-c", GUIDANCE, tiny_model(), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert result.returncode == 0, result.stderr
    ours, theirs, cached = json.loads(result.stdout.splitlines()[-1])
    assert ours == theirs and cached == 8 * 299


@pytest.mark.parametrize("module", PROGRAMS)
@pytest.mark.sweep
def test_two_interleaved_chats_hit(module, request):
    optional("sse_starlette" if module.startswith("llama_cpp") else module, load=False)
    command = [sys.executable, "-c", HARNESS.format(program=PROGRAMS[module]), tiny_model()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert result.returncode == 0, result.stderr
    decoded = json.loads(result.stdout.splitlines()[-1])
    assert min(decoded[:2]) > 800 and max(decoded[2:]) < 100
