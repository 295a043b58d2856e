import pytest


@pytest.fixture
def start(load, tmp_path):
    """Starts a `Llama` on the test's directory, as a new process would."""

    def start(kind="dense", cache=(), **settings):
        return load(kind, {"directory": tmp_path / "kv", **dict(cache)}, **settings)

    return start


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv" / "llamaprefix-v1"
