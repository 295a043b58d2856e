"""A short run of the soak. It is too short to say whether a figure is level."""

import pytest

from tests.soak.run import KINDS, drifting, soak


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_a_short_soak_fails_no_request(kind):
    totals, _ = soak(kind, 6000, seed=1)
    assert totals["operations"] >= 6000 and totals["generations"] > 300
    wanted = ("edits", "disconnects", "deletions", "replies checked against cold")
    assert all(totals[name] for name in wanted)


@pytest.mark.parametrize(
    ("name", "factor"), [("memory, MB", 1.02), ("threads", 1.1), ("drafted for a reply", 0.8)]
)
def test_a_figure_that_creeps_is_noticed(name, factor):
    level = {
        "memory, MB": 200,
        "threads": 12,
        "CPU for an operation, ms": 3,
        "drafted for a reply": 0.4,
    }
    assert not drifting([level] * 20)
    assert drifting([level | {name: level[name] * factor**n} for n in range(20)]) == [name]
