import logging
import os
import signal

import llama_cpp
import pytest

from llamaprefix import Llama
from llamaprefix.testing import tiny_model
from tests.support import QUIET

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it

if layers := os.environ.get("LLAMAPREFIX_GPU_LAYERS"):  # for ours, and for the cold oracle
    llama_cpp.Llama.__init__.__kwdefaults__["n_gpu_layers"] = int(layers)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


@pytest.fixture(params=[False, True], ids=["plain", "flash"])
def flash(request):
    return request.param


@pytest.fixture
def load():
    """Makes tiny `Llama`s, and closes them after the test."""
    loaded = []

    def load(kind="dense", cache=None, template=None, weights=0, **settings):
        path = tiny_model(kind, seed=weights, **({"chat_template": template} if template else {}))
        loaded.append(Llama(path, prefix_cache=cache, **{"n_ctx": 1024, **QUIET, **settings}))
        return loaded[-1]

    yield load
    for llm in loaded:
        llm.close()


@pytest.fixture(autouse=True)
def _no_silent_recovery(request, caplog):
    """The cache logs when it has to heal itself. Only a test marked `heals` may cause that."""
    yield
    for handler in logging.getLogger().handlers:  # a test's Ctrl-C can land inside `logging`
        while handler.lock is not None and handler.lock._is_owned():
            handler.release()
    if not request.node.get_closest_marker("heals"):
        records = [r for r in caplog.get_records("call") if r.name == "llamaprefix"]
        assert not [r.getMessage() for r in records if r.levelno >= logging.WARNING]
