"""llamaprefix's pytest fixtures. It is a module apart so that loading it imports no llama.cpp."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from llamaprefix import Llama

_OF_THE_FILE = ("kind", "chat_template")
_DEFAULTS: dict[str, Any] = {"n_ctx": 2048, "n_threads": 1, "n_threads_batch": 1, "verbose": False}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "tiny(kind='dense', chat_template=..., **llama_arguments): "
        "the model behind tiny_gguf and tiny_llama",
    )


@pytest.fixture
def tiny_gguf(request: pytest.FixtureRequest) -> Path:
    """The path of a tiny model. Choose it with the `tiny` mark, or an indirect parameter."""
    return _model(_settings(request))


@pytest.fixture
def tiny_llama(request: pytest.FixtureRequest) -> Iterator[Llama]:
    """A new `llamaprefix.Llama` on a tiny model, chosen as for `tiny_gguf`."""
    from llamaprefix import Llama

    settings = _settings(request)
    arguments = {name: value for name, value in settings.items() if name not in _OF_THE_FILE}
    llm = Llama(_model(settings), **_DEFAULTS | arguments)
    yield llm
    llm.close()


def _settings(request: pytest.FixtureRequest) -> dict[str, Any]:
    """A parameter overrides a test's mark, and that its module's."""
    settings: dict[str, Any] = {}
    for mark in reversed(list(request.node.iter_markers("tiny"))):
        settings |= dict(zip(_OF_THE_FILE, mark.args, strict=False)) | dict(mark.kwargs)
    parameter = getattr(request, "param", {})
    return settings | ({"kind": parameter} if isinstance(parameter, str) else parameter)


def _model(settings: dict[str, Any]) -> Path:
    from llamaprefix.testing import tiny_model

    return tiny_model(**{name: settings[name] for name in _OF_THE_FILE if name in settings})
