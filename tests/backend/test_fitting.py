"""Fitting a model to a real device, which is said to have less memory than it has."""

import contextlib
import pickle
from dataclasses import replace

import gguf
import numpy as np
import pytest

from llamaprefix import CacheConfig, Llama
from llamaprefix.dropin.llama import model_of
from llamaprefix.engine import devices
from llamaprefix.model.tuning import tune
from llamaprefix.testing import layers, tiny_model
from llamaprefix.testing.files import add_tensors, cached_gguf
from llamaprefix.testing.vocabulary import add_vocabulary
from tests.support import QUIET, ask, text

pytestmark = pytest.mark.skipif(not devices.gpu_backends(), reason="it needs a device")
EXPERTS, LAYERS, INNER = 8, 2, 512
GIVEN = {"n_ctx": 1024, "n_gpu_layers": None, **QUIET}


def _mixture(out):
    """The tiny dense model, with experts for its feed-forward layers."""
    rng, width = np.random.default_rng(0), layers.WIDTH
    out.add_context_length(8192)
    out.add_embedding_length(width)
    out.add_block_count(LAYERS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_feed_forward_length(INNER)
    out.add_head_count(layers.HEADS)
    out.add_head_count_kv(layers.KV_HEADS)
    out.add_key_length(layers.HEAD)
    out.add_value_length(layers.HEAD)
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(EXPERTS)  # so that rounding never picks another expert
    add_vocabulary(out, "")
    kept = (t for t in gguf.GGUFReader(tiny_model()).tensors if "ffn_" not in t.name)
    add_tensors(out, {tensor.name: tensor.data for tensor in kept})
    shapes = {"gate": (INNER, width), "up": (INNER, width), "down": (width, INNER)}
    for layer in range(LAYERS):
        tensors = {
            f"ffn_{name}_exps.weight": np.stack([layers.inside(rng, *shape)] * EXPERTS)
            for name, shape in shapes.items()
        }
        tensors["ffn_gate_inp.weight"] = layers.inside(rng, EXPERTS, width)
        add_tensors(out, tensors | layers.norms("ffn_norm"), f"blk.{layer}.")


@pytest.fixture
def mixture():
    return str(cached_gguf("tiny-mixture-1", "llama", _mixture))


def shrink_until(monkeypatch, path, is_reached):
    (gpu,) = devices.gpus()
    while True:
        found = tune(path, CacheConfig(tune=True), GIVEN).fit
        if is_reached(found.placement):
            return
        assert found.placement.gpu_layers
        smaller = replace(gpu, free_bytes=int(found.gpu_bytes * 8 / 7) - 1024)
        monkeypatch.setattr(devices, "gpus", lambda smaller=smaller: [smaller])


def test_a_device_that_was_added_at_run_time_is_seen():
    (gpu,) = devices.gpus()
    assert 0 < gpu.free_bytes <= gpu.total_bytes


def test_experts_that_do_not_fit_stay_on_the_cpu_also_after_a_pickle(monkeypatch, mixture, capfd):
    shrink_until(monkeypatch, mixture, lambda placement: placement.cpu_experts)
    with contextlib.closing(Llama(mixture, prefix_cache={"tune": True}, **GIVEN)) as first:
        state = pickle.dumps(first)
        first.verbose = True
        loud = pickle.dumps(first)
    with contextlib.closing(pickle.loads(loud)):
        moved = [line for line in capfd.readouterr().err.split("\n") if "overridden to" in line]
    assert len(moved) == 3 and all("blk.0.ffn" in line for line in moved)
    with contextlib.closing(pickle.loads(state)) as llm:
        assert "the experts of 1 layers on the CPU" in str(model_of(llm).settings)
        assert ask(llm, ask(llm, text(1, 300)).tokens + text(2, 9)).decoded == 10


def test_layers_that_do_not_fit_stay_on_the_cpu_and_chats_still_batch(monkeypatch, load):
    whole = model_of(load(cache={"tune": True}, **GIVEN)).manager.state.pool
    shrink_until(monkeypatch, str(tiny_model()), lambda placement: placement.gpu_layers == 2)
    llm = load(cache={"tune": True}, **GIVEN)
    pool = model_of(llm).manager.state.pool
    assert llm.model_params.n_gpu_layers == 2 and "2 of 3 layers" in str(model_of(llm).settings)
    assert (pool.branches, pool.idle_cells_cost) == (30, whole.idle_cells_cost)
    assert (whole.cells == 1024) == whole.idle_cells_cost
    ask(llm, text(1, 300))
