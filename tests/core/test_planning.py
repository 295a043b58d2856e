"""The tree, the table and the planner need no engine."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaprefix.cache.audit import audit_records
from llamaprefix.core.branch import Handle
from llamaprefix.core.ghosts import GhostTable
from llamaprefix.core.memory import Dense
from llamaprefix.core.plan import Demand, Fork, Open, SwapOut, Take
from llamaprefix.core.planner import Planner
from llamaprefix.core.policy import Policy
from llamaprefix.core.state import CacheState, Pool
from llamaprefix.core.tokens import common_prefix

paths = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(
    lambda runs: np.repeat(np.array(runs, np.int32), 37)[:-5]
)


def holding(*prompts, cells=10_000, idle_cells_cost=False):
    state = CacheState(Pool(Dense(), cells, 20, idle_cells_cost))
    for seq, prompt in enumerate(prompts):
        state.decode(state.open(seq, Handle()), Handle(), np.array(prompt, np.int32))
    return state


def plan(state, prompt):
    demand = Demand(np.array(prompt, np.int32), len(prompt) - 1)
    return Planner(state, Policy(), ram_bytes=10**9).plan(Handle(), demand)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(paths, min_size=1, max_size=8), paths)
def test_the_tree_matches_to_the_token_and_prunes_to_nothing(prompts, query):
    state = holding(*prompts)
    for seq in range(len(prompts)):
        audit_records(state, [])
        expected = max(common_prefix(prompt, query) for prompt in prompts[seq:])
        assert state.tree.match("", query).length == expected
        assert state.tree.match("other", query).length == 0
        state.close(state.branches[seq])
    assert (state.tree.roots, state.tree.span_count, state.table.used) == ({}, 0, 0)


def test_a_branch_is_continued_forked_or_left_alone():
    state = holding([1, 2, 3, 4])
    branch = state.branches[0]
    assert plan(state, [1, 2, 3, 4, 5]).start == Take(branch, 4)
    assert plan(state, [1, 2, 9]).start == Fork(branch, 1, 2)
    assert plan(state, [9, 9]).start == Open(1)
    assert state.tree.span_count == 1  # planning split nothing


def test_idle_branches_leave_only_where_they_cost_time_or_room():
    prompts = [1] * 40, [2] * 40
    assert plan(holding(*prompts), [3] * 40).swap_outs == ()
    assert len(plan(holding(*prompts, cells=100), [3] * 40).swap_outs) == 1
    state = holding(*prompts, idle_cells_cost=True)
    state.branches[1].owner = Handle()  # a running stream is spared
    assert plan(state, [3] * 40).swap_outs == (SwapOut(state.branches[0]),)


def test_a_chat_is_recognised_by_its_own_prompts_and_not_by_a_shared_start():
    counter, tokens = GhostTable(), np.arange(1000, dtype=np.int32)
    other = np.concatenate([tokens[:50], tokens[500:]])
    accesses = [
        ("", tokens[:100]),
        ("", other),
        ("", tokens[:150]),
        ("", tokens[:150]),
        ("b", tokens),
    ]
    assert [counter.access(*access)[0].turns for access in accesses] == [0, 0, 1, 1, 0]
