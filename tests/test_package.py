import dataclasses
import subprocess
import sys

import llama_cpp
import pytest

import llamaprefix
from llamaprefix import CacheConfig, ConfigError
from llamaprefix.config import parse_size


def test_all_lists_exactly_the_public_names():
    public = [name for name, value in vars(llamaprefix).items() if callable(value)]
    public.remove("__getattr__")
    assert llamaprefix.__all__ == sorted(public)


def test_importing_loads_nothing_that_only_the_tools_need():
    program = "import sys, llamaprefix; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {
        "fastapi",
        "gguf",
        "ijson",
        "ray",
        "huggingface_hub",
        "rich",
        "safetensors",
        "typer",
    } & set(loaded)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(0, 0), ("512", 512), ("2GiB", 2 * 1024**3), ("1.5 mb", 1_500_000), (" 64K ", 64_000)],
)
def test_sizes(size, nbytes):
    assert parse_size("ram", size) == nbytes


@pytest.mark.parametrize(
    "fields",
    [
        *({"ram": bad} for bad in (-1, 1.5, True, None, "", "lots", "-1GiB", "2 GiBs", "1,5GB")),
        *({"pool_tokens": bad} for bad in (0, "4096", 2**40)),
        *({"directory": bad} for bad in ("", 5, b"kv", "a\0b")),
        {"disk": "lots"},
        {"shift": "yes"},
        {"overflow": "wrap"},
        {"deterministic": True, "shift": True},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        CacheConfig(**fields)


def test_a_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        CacheConfig().ram = 0


def test_upstream_s_other_names_move_with_the_import():
    from llamaprefix import LlamaGrammar

    assert LlamaGrammar is llama_cpp.LlamaGrammar
    assert not hasattr(llamaprefix, "Nonsense")
