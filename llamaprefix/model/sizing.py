"""Fitting a model into a machine: a pure function of the machine's facts and the model's costs.

What doesn't fit on the GPUs gives way as in llama-server: first the context, then the experts of
some layers, and then whole layers. The memory that is left goes to the pool and the mirror.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamaprefix.core.memory import Memory
from llamaprefix.engine.devices import Gpu
from llamaprefix.engine.settings import most_cells, most_sequences

AGENT_CONTEXT = 32_768  # holds a coding agent's first prompt, and about as much again of its work
LEAST_CONTEXT = 8192  # a default context also has the RoPE factors that one of this size has
_MOST_ON_CPU, _MOST_ON_GPU = 65_536, 262_144  # of a pool that is larger than its context
_MOST_MIRRORED, _LEAST_STREAM = 4, 1024
_DENSE_PARALLEL, _OTHER_PARALLEL = 32, 3
_MARGIN, _MARGIN_SHARE = 2**30, 8  # that stays free on each GPU: the less of a GiB and an eighth
_PADDING = 256


class Line(NamedTuple):
    """Bytes that grow with the pool."""

    fixed: float
    per_cell: float

    def at(self, cells: int) -> float:
        return self.fixed + self.per_cell * cells


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a model costs in bytes, on one build with given settings. footprint.py measures it."""

    memory: Memory
    trained: int  # its context
    original_context: int = 0  # past which it uses LongRoPE's long factors
    embeddings: int  # they always stay on the host
    layers: Sequence[int]  # without their experts; the output is the last
    experts: Sequence[int]  # of each of those
    state: Line  # keys, values, windows and recurrent states
    scratch: Line  # compute buffers
    idle_cells_are_free: bool


@dataclass(frozen=True)
class Machine:
    """This process's share of the free memory, after the RAM tier has had its own."""

    host_bytes: float
    gpus: Sequence[Gpu] = ()


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the caller has set, and so stands."""

    n_ctx: int | None = None
    pool: int | None = None
    parallel: int | None = None
    gpu_layers: int | None = None
    may_mirror: bool = True


class Placement(NamedTuple):
    gpu_layers: int  # counted from the output back, as llama.cpp does
    cpu_experts: tuple[int, ...] = ()  # those of them whose experts stay on the CPU


@dataclass(frozen=True, kw_only=True)
class Fit:
    placement: Placement
    n_layers: int  # with the output
    n_ctx: int
    pool: int
    parallel: int
    mirrored: int  # how many sequences the mirror has
    stream: int  # the cells of each
    gpu_bytes: int
    host_bytes: int  # without the RAM tier


def fit(machine: Machine, model: Footprint, given: Given) -> Fit:
    least = given.pool or given.n_ctx or min(LEAST_CONTEXT, model.trained)
    placement = _place(machine, model, given.gpu_layers, least)
    is_offloaded = placement.gpu_layers > 0
    on_gpu, on_host = _loads(model, placement)

    # The host's memory is everyone's, so only a part is taken. A card's is there to be used.
    is_shared = any(gpu.shares_host_memory for gpu in machine.gpus)
    spare = _cells_in(machine.host_bytes, _sum(on_host, on_gpu) if is_shared else on_host)
    gpu_cells = _cells_in(_gpu_budget(machine), on_gpu) if is_offloaded else math.inf
    room, agent_room = (int(min(gpu_cells, spare * share, 2**30)) for share in (1 / 2, 2 / 3))

    backends = {gpu.backend for gpu in machine.gpus}
    parallel = given.parallel or default_parallel(
        model.memory, backends, placement.gpu_layers, len(model.layers) - 1
    )
    is_pooled = model.idle_cells_are_free and model.memory.has_cells
    has_mirror = is_pooled and given.may_mirror and not is_offloaded
    n_ctx = given.n_ctx or _default_context(model, room, agent_room, given.pool, has_mirror)

    stream = min(n_ctx, AGENT_CONTEXT, _rounded(room - (given.pool or n_ctx))) if has_mirror else 0
    if stream < min(n_ctx, _LEAST_STREAM):
        stream = 0
    useful = min(
        parallel * n_ctx if is_pooled else n_ctx,
        most_cells(model.original_context, n_ctx),
        _MOST_ON_GPU if is_offloaded else _MOST_ON_CPU,
        max(room // 2, room - _MOST_MIRRORED * stream),
    )
    pool = given.pool or max(n_ctx, _rounded(useful))
    mirrored = max(0, min(min(room - pool, pool) // stream, _MOST_MIRRORED)) if stream else 0
    return Fit(
        placement=placement,
        n_layers=len(model.layers),
        n_ctx=n_ctx,
        pool=pool,
        parallel=parallel,
        mirrored=mirrored,
        stream=stream,
        gpu_bytes=int(on_gpu.at(pool)),
        host_bytes=int(on_host.at(pool + mirrored * stream)),
    )


def default_parallel(
    memory: Memory, backends: Collection[str], gpu_layers: int, n_layers: int
) -> int:
    usual = _OTHER_PARALLEL if memory.needs_checkpoints else _DENSE_PARALLEL
    return min(usual, most_sequences(backends, gpu_layers, n_layers) - 1)


def _place(machine: Machine, model: Footprint, given: int | None, cells: int) -> Placement:
    """The fastest placement that leaves room for so many cells."""
    count = len(model.layers)
    if not machine.gpus:
        return Placement(0)
    if given is not None:
        return Placement(count if given < 0 else min(given, count))
    budget = _gpu_budget(machine)
    fitting = (each for each in _placements(model) if _loads(model, each)[0].at(cells) <= budget)
    return next(fitting, Placement(0))


def _placements(model: Footprint) -> Iterator[Placement]:
    """The fastest first. Experts leave evenly, as llama.cpp deals layers to GPUs by their count."""
    count, sparse = len(model.layers), [n for n, size in enumerate(model.experts) if size]
    for leaving in range(len(sparse)):
        yield Placement(count, tuple(sparse[n * len(sparse) // leaving] for n in range(leaving)))
    for gpu_layers in range(count, 0, -1):
        yield Placement(gpu_layers, tuple(n for n in sparse if n >= count - gpu_layers))


def _loads(model: Footprint, placement: Placement) -> tuple[Line, Line]:
    """What the GPUs then hold, and what the host does."""
    count, state = len(model.layers), model.state
    there = range(count - placement.gpu_layers, count)
    weights = sum(model.layers[n] for n in there)
    weights += sum(model.experts[n] for n in there if n not in placement.cpu_experts)
    others = model.embeddings + sum(model.layers) + sum(model.experts) - weights
    share = max(0, len(there) - 1) / max(1, count - 1)
    on_gpu = Line(weights + share * state.fixed, share * state.per_cell)
    on_host = Line(others + (1 - share) * state.fixed, (1 - share) * state.per_cell)
    if there:
        return _sum(on_gpu, model.scratch), on_host
    return on_gpu, _sum(on_host, model.scratch)


def _gpu_budget(machine: Machine) -> int:
    free = (gpu.free_bytes for gpu in machine.gpus)
    return sum(each - min(_MARGIN, each // _MARGIN_SHARE) for each in free)


def _default_context(
    model: Footprint, room: int, agent_room: int, pool: int | None, has_mirror: bool
) -> int:
    """As much of the trained length as fits. Past an agent's, the mirror gets as much as it."""
    longer = (room + AGENT_CONTEXT) // 2 if has_mirror and room > AGENT_CONTEXT else room
    allowed = max(min(agent_room, AGENT_CONTEXT), longer, LEAST_CONTEXT)
    n_ctx = min(model.trained, _rounded(allowed), pool or model.trained)
    # LongRoPE switches its factors by the context's size, and stored state is keyed by that.
    if 0 < model.original_context < LEAST_CONTEXT:
        return max(n_ctx, LEAST_CONTEXT)
    return min(n_ctx, most_cells(model.original_context, LEAST_CONTEXT))


def _cells_in(budget: float, load: Line) -> float:
    return max(0, budget - load.fixed) / load.per_cell if load.per_cell else math.inf


def _sum(one: Line, other: Line) -> Line:
    return Line(one.fixed + other.fixed, one.per_cell + other.per_cell)


def _rounded(cells: int) -> int:
    return cells - cells % _PADDING
