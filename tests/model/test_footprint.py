"""What is measured of a model before its weights are read, and what is said if it can't load."""

import llama_cpp
import pytest

from llamaprefix import CacheConfig, Llama
from llamaprefix.dropin.llama import model_of
from llamaprefix.engine import devices, settings
from llamaprefix.engine.costs import measure_costs
from llamaprefix.model import footprint, tuning
from llamaprefix.testing import tiny_model
from tests.support import MODELS, QUIET

Q8 = llama_cpp.GGML_TYPE_Q8_0


@pytest.mark.parametrize("kind", MODELS)
def test_a_cell_costs_what_a_decoded_token_adds(load, kind):
    path, arguments = tiny_model(kind), {"flash_attn": True, "swa_full": False, **QUIET}
    found = footprint.measure(str(path), arguments, CacheConfig(tune=True))
    manager = model_of(load(kind, **arguments)).manager
    added = measure_costs(manager.engine, manager.memory).token_bytes
    assert 0 <= added - found.state.per_cell <= 24  # a saved cell also has its position
    assert found.idle_cells_are_free != manager.state.pool.idle_cells_cost or kind == "recurrent"
    assert 0.95 < (found.embeddings + sum(found.layers)) / path.stat().st_size < 1
    assert found.scratch.at(32_768) > 0


@pytest.mark.parametrize("cache", [{}, {"tune": True}])
def test_a_model_that_can_t_load_has_llama_cpp_s_own_reason(tmp_path, cache):
    path = tmp_path / "cut.gguf"
    path.write_bytes(tiny_model().read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"Failed to load model.*not within the file bounds"):
        Llama(path, prefix_cache=cache, **QUIET)
    with pytest.raises(ValueError, match=r"Failed to create.*requires flash_attn"):
        Llama(tiny_model(), prefix_cache=cache, flash_attn=False, type_v=Q8, **QUIET)


@pytest.mark.parametrize(
    ("backend", "types", "are_free"),
    [("CUDA", {}, True), ("CUDA", {"type_k": Q8}, False), ("MTL", {"type_v": Q8}, True)],
)
def test_idle_cells_cost_where_cuda_converts_them(backend, types, are_free):
    params = llama_cpp.llama_context_default_params()
    for name, value in types.items():
        setattr(params, name, value)
    assert settings.idle_cells_are_free(params, {backend}, has_kv_rows=True) == are_free


@pytest.mark.parametrize(
    ("backend", "layers", "sequences"), [("MTL", -1, 9), ("CUDA", 2, 31), ("CUDA", -1, 32)]
)
def test_an_untuned_pool_has_no_more_sequences_than_its_gpu_bears(
    load, monkeypatch, backend, layers, sequences
):
    monkeypatch.setattr(devices, "gpu_backends", lambda: {backend})
    assert load(flash_attn=True, n_gpu_layers=layers).context_params.n_seq_max == sequences


@pytest.mark.parametrize(
    ("arguments", "share", "free"),
    [
        ({}, 1, [20, 10]),
        ({}, 0.25, [6, 3]),
        ({"tensor_split": [1, 1]}, 1, [10, 10]),
        ({"split_mode": llama_cpp.LLAMA_SPLIT_MODE_NONE, "main_gpu": 1}, 1, [0, 10]),
    ],
)
def test_a_replica_counts_on_its_share_of_the_gpus_that_it_will_use(
    monkeypatch, arguments, share, free
):
    cards = [devices.Gpu("CUDA", 20, 24), devices.Gpu("CUDA", 10, 12)]
    monkeypatch.setattr(devices, "gpus", lambda: cards)
    assert [gpu.free_bytes for gpu in tuning._usable_gpus(arguments, share)] == free
