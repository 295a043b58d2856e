"""The choice of settings, on a table of real machines and the shapes of real models."""

import itertools
from dataclasses import replace

import pytest

from llamaprefix.core.memory import Dense, Hybrid, SlidingWindow
from llamaprefix.engine.devices import CUDA, METAL, Gpu
from llamaprefix.model.sizing import Footprint, Given, Line, Machine, fit

GB, MB = 2**30, 2**20
RAM_TIER = 2 * GB


def shape(memory, *, layers, each, ends, cell, experts=0, fixed=0, trained=131_072):
    """With about the sizes of its Q4_K_M file, in MB. `cell` has the bytes of F16 state."""
    return Footprint(
        memory=memory,
        trained=trained,
        embeddings=ends[0] * MB,
        layers=[each * MB] * layers + [ends[1] * MB],
        experts=[experts * MB] * layers + [0],
        state=Line(fixed * MB, cell),
        scratch=Line(500 * MB, 2048),
        idle_cells_are_free=True,
    )


MODELS = {
    "Llama 3.1 8B": shape(Dense(), layers=32, each=125, ends=(282, 411), cell=131_072),
    "Qwen3.5 9B": shape(
        Hybrid(0), layers=32, each=125, ends=(546, 796), cell=32_768, fixed=804, trained=262_144
    ),
    "Gemma 3 12B": shape(
        SlidingWindow(1024), layers=48, each=128, ends=(788, 788), cell=65_536, fixed=1440
    ),
    "Qwen3 30B-A3B": shape(
        Dense(), layers=48, each=12, ends=(167, 243), cell=98_304, experts=348, trained=40_960
    ),
}
ONE_LAYER = {"Llama 3.1 8B": 4096, "Qwen3.5 9B": 4096, "Gemma 3 12B": 8192, "Qwen3 30B-A3B": 2048}


def machine(free, backend=None, on_gpu=0):
    gpus = [Gpu(backend, int(on_gpu * GB), int(on_gpu * GB), backend == METAL)] if backend else []
    return Machine(free * GB - RAM_TIER, gpus)


MACHINES = {  # what is free in GB: on the host, and within the GPU's limit
    "Mac 16": machine(12, METAL, 10.6),
    "Mac 64": machine(56, METAL, 48),
    "card 8": machine(28, CUDA, 7.5),
    "card 24": machine(60, CUDA, 23.3),
    "CPU": machine(30),
}


def on(where, name, **given):
    """Metal's scratch has one layer's keys and values for each cell and each sequence."""
    model, given = MODELS[name], Given(**given)
    if "Mac" in where:
        sequences = fit(MACHINES[where], model, given).parallel + 1
        model = replace(model, scratch=Line(500 * MB, 2048 + sequences * ONE_LAYER[name]))
    return fit(MACHINES[where], model, given)


@pytest.mark.parametrize(("where", "name"), list(itertools.product(MACHINES, MODELS)))
def test_every_model_stays_within_every_gpu(where, name):
    found = on(where, name)
    assert found.gpu_bytes <= 0.96 * sum(gpu.free_bytes for gpu in MACHINES[where].gpus)
    assert 8192 <= found.n_ctx <= min(found.pool, MODELS[name].trained)
    if found.pool > 8192:  # then it had room, and must have left some
        shared = found.gpu_bytes if "Mac" in where else 0
        assert found.host_bytes + shared < MACHINES[where].host_bytes


TABLE = [  # layers on the GPU, layers whose experts aren't, the context, the pool and `parallel`
    ("Mac 16", "Llama 3.1 8B", (33, 0, 20736, 20736, 8)),
    ("Mac 16", "Qwen3.5 9B", (33, 0, 36608, 36608, 3)),
    ("Mac 16", "Gemma 3 12B", (49, 0, 8192, 8192, 3)),
    ("Mac 16", "Qwen3 30B-A3B", (49, 27, 8192, 8192, 8)),
    ("Mac 64", "Llama 3.1 8B", (33, 0, 131072, 154368, 8)),
    ("Mac 64", "Qwen3.5 9B", (33, 0, 262144, 262144, 3)),
    ("Mac 64", "Gemma 3 12B", (49, 0, 131072, 238336, 3)),
    ("Mac 64", "Qwen3 30B-A3B", (49, 0, 40960, 163584, 8)),
    ("card 8", "Llama 3.1 8B", (33, 0, 14080, 14080, 32)),
    ("card 8", "Qwen3.5 9B", (33, 0, 18432, 18432, 3)),
    ("card 8", "Gemma 3 12B", (33, 0, 8448, 8448, 3)),
    ("card 8", "Qwen3 30B-A3B", (49, 35, 8960, 8960, 32)),
    ("card 24", "Llama 3.1 8B", (33, 0, 131072, 141056, 32)),
    ("card 24", "Qwen3.5 9B", (33, 0, 262144, 262144, 3)),
    ("card 24", "Gemma 3 12B", (49, 0, 131072, 216576, 3)),
    ("card 24", "Qwen3 30B-A3B", (49, 0, 40960, 50176, 32)),
    ("CPU", "Llama 3.1 8B", (0, 0, 62464, 62464, 32)),
    ("CPU", "Qwen3.5 9B", (0, 0, 182016, 182016, 3)),
    ("CPU", "Gemma 3 12B", (0, 0, 90112, 90112, 3)),
    ("CPU", "Qwen3 30B-A3B", (0, 0, 40960, 40960, 32)),
]


@pytest.mark.parametrize(("where", "name", "expected"), TABLE)
def test_the_choices(where, name, expected):
    found = on(where, name)
    gpu_layers, cpu_experts = found.placement
    assert (gpu_layers, len(cpu_experts), found.n_ctx, found.pool, found.parallel) == expected


def test_the_context_gives_way_first_then_the_experts_and_then_layers():
    model = MODELS["Qwen3 30B-A3B"]
    found = [fit(machine(60, CUDA, n / 4), model, Given()) for n in range(100, 0, -1)]
    moved = [len(f.placement.cpu_experts) for f in found if f.placement.gpu_layers == 49]
    assert moved == sorted(moved)
    assert max(f.n_ctx for f in found if f.placement.cpu_experts) < 16_384 < found[0].n_ctx
    partial = [f.placement for f in found if 0 < f.placement.gpu_layers < 49]
    assert partial and all(len(experts) == layers - 1 for layers, experts in partial)
    assert found[-1].placement.gpu_layers == 0 and found[-1].mirrored


def test_experts_leave_every_gpu_alike():
    cards = Machine(60 * GB, [Gpu(CUDA, 7 * GB, 8 * GB)] * 2)
    experts = fit(cards, MODELS["Qwen3 30B-A3B"], Given()).placement.cpu_experts
    assert experts and abs(2 * sum(layer < 24 for layer in experts) - len(experts)) <= 1


def test_what_was_given_is_kept_and_the_rest_gives_way():
    found = on("card 8", "Llama 3.1 8B", n_ctx=32_768)
    assert found.n_ctx == 32_768 and 0 < found.placement.gpu_layers < 33
    assert on("card 8", "Qwen3 30B-A3B", gpu_layers=-1).placement == (49, ())
    found = on("card 24", "Llama 3.1 8B", gpu_layers=10, pool=20_480, parallel=40)
    assert (found.placement.gpu_layers, found.pool, found.parallel) == (10, 20_480, 40)


def test_with_layers_on_the_cpu_there_are_under_32_sequences():
    for layers in (0, 10, 32):
        assert on("card 24", "Llama 3.1 8B", gpu_layers=layers).parallel + 1 == 31


def test_where_idle_cells_cost_the_pool_is_one_context():
    model = replace(MODELS["Llama 3.1 8B"], idle_cells_are_free=False, trained=8192)
    assert fit(MACHINES["card 24"], model, Given()).pool == 8192


@pytest.mark.parametrize(
    ("spare", "trained", "n_ctx"),
    [(10**7, 131_072, 131_072), (10**7, 4096, 4096), (60_000, 131_072, 32_768), (0, 131_072, 8192)],
)
def test_the_default_context_is_as_much_of_the_trained_length_as_fits(spare, trained, n_ctx):
    assert on_a_host_with(spare, trained).n_ctx == n_ctx


@pytest.mark.parametrize(
    ("spare_contexts", "contexts", "mirrored"),
    [(100, 32, 4), (10, 6, 4), (6, 3, 3), (2.5, 1.25, 1), (1, 1, 0), (-5, 1, 0)],
)
def test_the_pool_and_the_mirror_share_half_of_the_host(spare_contexts, contexts, mirrored):
    found = on_a_host_with(2 * spare_contexts * 1024, trained=1024)
    assert (found.pool, found.mirrored) == (contexts * 1024, mirrored)


def on_a_host_with(cells, trained):
    weightless = shape(Dense(), layers=1, each=0, ends=(0, 0), cell=1, trained=trained)
    return fit(Machine(cells), replace(weightless, scratch=Line(0, 0)), Given())
