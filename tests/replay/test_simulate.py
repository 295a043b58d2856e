import json
import random

import pytest
from typer.testing import CliRunner

from llamaprefix.cli import app
from llamaprefix.replay import policies
from llamaprefix.replay.trace import Prompt, Trace


@pytest.fixture
def simulate(tmp_path):
    def simulate(lines, *options):
        (tmp_path / "trace.jsonl").write_text("\n".join(lines))
        arguments = ["simulate", tmp_path / "trace.jsonl", *options]
        return CliRunner().invoke(app, list(map(str, arguments)))

    return simulate


def line(*ids, short=0, timestamp=0):
    return json.dumps(
        {"timestamp": timestamp, "input_length": 512 * len(ids) - short, "hash_ids": ids}
    )


def trace_of(paths):
    numbers = {}
    blocks = [tuple(numbers.setdefault(block, len(numbers)) for block in path) for path in paths]
    return Trace([Prompt(each, 512 * len(each)) for each in blocks])


def test_the_hit_rates_of_a_small_trace(simulate):
    lines = [line(1, 2), line(3, 4), line(1, 2, 5, short=112), line(3, 2)]
    result = simulate(lines, "--json", "--capacity-tokens", 10_000, "--capacity-tokens", 1024)
    small, large = map(json.loads, result.stdout.splitlines())
    total = 9 * 512 - 112
    assert large["hit_rate"] == large["lru_hit_rate"] == large["best_hit_rate"] == 3 * 512 / total
    assert (small["lru_hit_rate"], small["best_hit_rate"]) == (0, 2 * 512 / total)
    assert "34.2%" in simulate(lines, "--capacity-tokens", 10_000).stdout


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("[]", "must be an object"),
        ('{"input_length": 0, "hash_ids": []}', "input_length"),
        ('{"input_length": 9, "hash_ids": ["a"]}', "hash_ids"),
        ('{"input_length": 900, "hash_ids": [1]}', "--block-tokens"),
        (line(1, timestamp="now"), "timestamp"),
    ],
)
def test_a_bad_line_is_named(simulate, bad, cause):
    result = simulate([line(1), bad], "--capacity-tokens", 1)
    assert result.exit_code == 1 and "line 2" in result.stderr and cause in result.stderr


def test_replicas_keep_what_a_plain_balancer_loses(simulate):
    lines = [
        line(
            0,
            *(100 * user + block for block in range(3 + turn)),
            timestamp=9000 * (40 * turn + user),
        )
        for turn in range(4)
        for user in range(1, 41)
    ]
    result = json.loads(
        simulate(lines, "--json", "--capacity-tokens", 10**6, "--replicas", 4).stdout
    )
    assert result["hit_rate"] > 0.95 * result["one_cache_hit_rate"]
    assert result["default_router_hit_rate"] < 0.8 * result["hit_rate"] and result["busiest"] < 1.3


def chats(turns, users):
    """Users in random order. `turns` says how many a new chat will have."""
    rng = random.Random(0)
    open_chats = [([], 0)] * users
    for _ in range(1200):
        path, left = open_chats[user := rng.randrange(users)]
        if not left:
            path, left = [object(), object()], turns(rng)
        open_chats[user] = [*path, object()], left - 1
        yield open_chats[user][0]


@pytest.mark.parametrize(
    "turns",
    [lambda rng: rng.choice([1] * 8 + [8]), lambda rng: 2],
    ids=["a chat that came back comes again", "a chat that came back is over"],
)
def test_the_policy_learns_opposite_habits_and_beats_lru_on_both(turns):
    trace = trace_of(chats(turns, users=40))
    ours, lru, best = (
        trace.hit_rate(policy(trace, 80 * 512), 400)
        for policy in (policies.ours, policies.least_recently_used, policies.best_possible)
    )
    assert 1.2 * lru < ours <= best
