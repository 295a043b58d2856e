"""What Windows does otherwise, acted out."""

import queue
import time
from pathlib import Path

from llamaprefix.dropin.llama import model_of
from llamaprefix.scheduler import loop
from tests.support import ask, is_on_disk, text


def test_a_deletion_waits_for_a_reader_of_the_file(load, tmp_path, monkeypatch):
    llm, unlink, refusals = load(cache={"directory": tmp_path}), Path.unlink, iter(range(3))
    ask(llm, text(1, 300))
    llm.prefix_cache.flush()

    def in_use_at_first(path, missing_ok=False):
        if path.suffix == ".state" and next(refusals, None) is not None:
            error = PermissionError("it is being used by another process")
            error.winerror = 32
            raise error
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", in_use_at_first)
    assert llm.prefix_cache.forget(text(1, 300)) >= 300
    assert next(refusals, None) is None and not list(tmp_path.glob("**/*.state"))
    assert not is_on_disk(tmp_path, text(1, 300))


def test_a_wait_shorter_than_a_tick_is_no_lock_s_timeout(load, monkeypatch):
    class Coarse(queue.Queue):
        def get(self, timeout=None):
            assert timeout is None
            return super().get()

    monkeypatch.setattr(loop, "_TICK_SECONDS", 0.016)
    ours = model_of(load()).loop
    ours._wakeups, started = Coarse(), time.perf_counter()
    ours._wait(0.002)
    assert time.perf_counter() - started >= 0.002
