"""Measuring what a model's state weighs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from llamaprefix.core.memory import Memory
from llamaprefix.engine.batch import Run
from llamaprefix.engine.protocol import Engine


@dataclass(frozen=True)
class Costs:
    token_bytes: int
    checkpoint_bytes: int  # once the window, if there is one, is full


def measure_costs(engine: Engine, memory: Memory) -> Costs:
    """Decode two tokens in the empty engine, and see what the second adds."""
    sizes = []
    for position in range(2):
        engine.decode([Run(0, position, np.zeros(1, np.int32), rows=0)])
        sizes.append(engine.sizes(0))
    engine.remove(0)
    (attention, checkpoint), (more_attention, more_checkpoint) = sizes
    window = memory.window_size
    growth = (more_checkpoint - checkpoint) * max(0, window - 1)
    return Costs(more_attention - attention, checkpoint + growth)
