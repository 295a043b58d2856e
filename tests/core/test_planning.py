"""The tree, the table and the planner need no engine."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaprefix.core.branch import Cursor
from llamaprefix.core.holdings import Holdings, Pool
from llamaprefix.core.memory import Dense
from llamaprefix.core.plan import Demand, Fork, Open, Park, Take
from llamaprefix.core.planner import Planner
from llamaprefix.core.policy import Policy
from llamaprefix.core.tokens import common_prefix
from llamaprefix.core.turns import TurnCounter
from llamaprefix.runtime.audit import audit_records

paths = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(
    lambda runs: np.repeat(np.array(runs, np.int32), 37)[:-5]
)


def holding(*prompts, cells=10_000, idle_cells_cost=False):
    held = Holdings(Pool(Dense(), cells, 20, idle_cells_cost, can_shift=True))
    for seq, prompt in enumerate(prompts):
        held.decode(held.open(seq, ""), Cursor(), np.array(prompt, np.int32))
    return held


def plan(held, prompt):
    demand = Demand(np.array(prompt, np.int32), len(prompt) - 1)
    return Planner(held, Policy(), ram_bytes=10**9).plan(Cursor(), demand)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(paths, min_size=1, max_size=8), paths)
def test_the_tree_matches_to_the_token_and_prunes_to_nothing(prompts, query):
    held = holding(*prompts)
    for seq in range(len(prompts)):
        audit_records(held, [])
        expected = max(common_prefix(prompt, query) for prompt in prompts[seq:])
        assert held.tree.match("", query).length == expected
        assert held.tree.match("other", query).length == 0
        held.close(held.branches[seq])
    assert (held.tree.roots, held.tree.span_count, held.table.used) == ({}, 0, 0)


def test_a_branch_is_continued_forked_or_left_alone():
    held = holding([1, 2, 3, 4])
    branch = held.branches[0]
    assert plan(held, [1, 2, 3, 4, 5]).start == Take(branch, 4)
    assert plan(held, [1, 2, 9]).start == Fork(branch, 1, 2)
    assert plan(held, [9, 9]).start == Open(1)
    assert held.tree.span_count == 1  # planning split nothing


def test_idle_branches_leave_only_where_they_cost_time_or_room():
    prompts = [1] * 40, [2] * 40
    assert plan(holding(*prompts), [3] * 40).parks == ()
    assert len(plan(holding(*prompts, cells=100), [3] * 40).parks) == 1
    held = holding(*prompts, idle_cells_cost=True)
    held.branches[1].owner = Cursor()  # a running stream is spared
    assert plan(held, [3] * 40).parks == (Park(held.branches[0]),)


def test_a_chat_is_recognised_by_its_own_prompts_and_not_by_a_shared_start():
    counter, tokens = TurnCounter(), np.arange(1000, dtype=np.int32)
    other = np.concatenate([tokens[:50], tokens[500:]])
    visits = [
        ("", tokens[:100]),
        ("", other),
        ("", tokens[:150]),
        ("", tokens[:150]),
        ("b", tokens),
    ]
    assert [counter.visit(*visit)[0].turns for visit in visits] == [0, 0, 1, 1, 0]
