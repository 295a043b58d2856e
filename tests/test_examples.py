import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from llamaprefix.testing import tiny_model
from tests.support import words

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_the_chat_backend_keeps_every_user_warm(monkeypatch):
    monkeypatch.setenv("MODEL", str(tiny_model()))
    backend = runpy.run_path(str(EXAMPLES / "chat_backend.py"))
    with TestClient(backend["app"]) as client:
        for text in (words(1, 300), "More"):
            for chat in "ab":
                reply = client.post(f"/chat/{chat}", json={"text": chat + text})
                assert reply.text == backend["chats"][chat][-1]["content"]
    assert backend["llm"].llm.prefix_cache.stats().cached_tokens > 2 * 300


def test_questions_reuse_their_pinned_documents(tmp_path):
    for seed in (1, 2):
        (tmp_path / f"{seed}.txt").write_text(words(seed, 400))
    result = run(EXAMPLES / "pinned_documents.py", tiny_model(), "1.txt", "2.txt", cwd=tmp_path)
    reused = [int(count) for count in re.findall(r"^Reused (\d+)", result.stdout, re.MULTILINE)]
    assert len(reused) == 4 and min(reused) > 400 and "pinned" in result.stdout


@pytest.mark.sweep
def test_the_regression_test_passes_and_catches_a_clock(tmp_path):
    source = (EXAMPLES / "test_prompt_is_cacheable.py").read_text()
    (tmp_path / "test_good.py").write_text(source)
    (tmp_path / "test_bad.py").write_text(
        source.replace('"content": RULES', '"content": now + RULES')
    )
    output = run("-m", "pytest", cwd=tmp_path).stdout
    assert "1 failed, 1 passed" in output and "FAILED test_bad.py" in output
    assert "Move what changes" in output
