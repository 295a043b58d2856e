"""Ours against every peer, on the same work."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import report, workloads
from benchmarks.contestant import (
    DISK_CACHE,
    EXAMPLE_SERVER,
    FLOOR,
    LLAMA_SERVER,
    OUR_SERVER,
    OURS,
    RAM_CACHE,
    SLOT_FILES,
    SLOTS_IN_TURN,
    STOCK,
    Contestant,
    Setup,
)
from benchmarks.libraries import Apart
from benchmarks.race import Record, race, token_bytes
from benchmarks.script import Request, Script, least_decoded
from benchmarks.servers import DidNotStart, Server

_LIBRARIES = (STOCK, RAM_CACHE, DISK_CACHE, FLOOR, OURS)
SERVER_PEERS = (LLAMA_SERVER, SLOT_FILES, SLOTS_IN_TURN, EXAMPLE_SERVER)
_NO_PEERS = (FLOOR, OURS, OUR_SERVER)


@dataclass(frozen=True)
class Workload:
    title: str
    requests: Callable[[Script], Iterable[Request]]
    setup: dict[str, Any] = field(default_factory=dict)
    flash: tuple[str, ...] = (STOCK,)  # on CPU it pays for long prompts, and in a shared pool
    at_once: int = 1
    restarts: bool = False
    looks_alike: bool = False  # llama-server would send every chat to one slot
    does_less: bool = False  # than llama-server, by design


_ALL = (*_LIBRARIES, *SERVER_PEERS, OUR_SERVER)


def catalogue(agent_log: Path | None) -> dict[str, Workload]:
    chats = workloads.interleaved
    every = {
        "interleaved": Workload("Interleaved users", partial(chats, turns=8), {"slots": 4}),
        "side": Workload("Side requests", workloads.side_requests, {"slots": 2}),
        "crowd": Workload(
            "More chats than the budget holds",
            partial(chats, rules=1000, opening=300, turns=3, users=8),
            {"budget": 112 * 1024**2},
            flash=(STOCK, RAM_CACHE, LLAMA_SERVER),
            does_less=True,
        ),
        "agents": Workload(
            "Agent runs",
            lambda script: workloads.agents(script, agent_log or Path()),
            {"n_ctx": 3072, "slots": 3},
            flash=_ALL,
            looks_alike=True,
        ),
        "edits": Workload(
            "Regenerate and edit", workloads.edits, {"slots": 2}, (STOCK, LLAMA_SERVER)
        ),
        "trimmed": Workload(
            "A trimmed history",
            workloads.trimmed,
            {"shift": True},
            (STOCK, RAM_CACHE, DISK_CACHE, FLOOR, EXAMPLE_SERVER),
        ),
        "restart": Workload(
            "A restart",
            partial(chats, opening=1400, turns=10, users=1),
            flash=(STOCK, LLAMA_SERVER),
            restarts=True,
            does_less=True,
        ),
        "concurrent": Workload(
            "8 concurrent users",
            partial(chats, opening=250, turns=7, users=8, length=32),
            {"n_ctx": 1024, "slots": 8},
            flash=(STOCK, OURS, OUR_SERVER),
            at_once=8,
        ),
        "no-reuse": Workload("No reuse", workloads.no_reuse, flash=_ALL),
    }
    return {name: each for name, each in every.items() if agent_log or name != "agents"}


@dataclass(frozen=True)
class Field:
    """Who takes part."""

    setup: Setup
    programs: dict[str, Path]  # of the servers that were given
    only: list[str]
    both: bool  # try everybody with flash attention and without, and keep the better

    def names(self, workload: Workload) -> list[str]:
        left_out = {name for name in SERVER_PEERS if name not in self.programs}
        left_out |= {RAM_CACHE} if workload.restarts else {SLOT_FILES}
        left_out |= set() if workload.looks_alike else {SLOTS_IN_TURN}
        left_out |= {FLOOR} if workload.at_once > 1 else set()
        return [name for name in _ALL if name not in left_out and name in (self.only or _ALL)]


def starts(name: str, program: Path, setup: Setup) -> bool:
    try:
        Server(name, program, setup, token_bytes(setup.model)).close()
    except DidNotStart as error:
        report.notes.print(str(error), markup=False)
        return False
    return True


def run(workload: Workload, field: Field) -> tuple[dict[str, Record], list[bool]]:
    setup, size = replace(field.setup, **workload.setup), token_bytes(field.setup.model)
    requests = list(workload.requests(Script(setup.model)))
    waves = [requests[i : i + workload.at_once] for i in range(0, len(requests), workload.at_once)]
    tried = {
        f"{name} {flash}": (name, flash)
        for name in field.names(workload)
        for flash in ((False, True) if field.both else (name in workload.flash,))
    }
    with tempfile.TemporaryDirectory() as root:
        entrants: dict[str, Callable[[], Contestant]] = {}
        for label, (name, flash) in tried.items():
            folder = Path(tempfile.mkdtemp(dir=root)) if workload.restarts else None
            own = replace(setup, flash=flash, folder=folder)
            entrants[label] = (
                partial(Apart, name, own)
                if name in _LIBRARIES
                else partial(Server, name, field.programs.get(name), own, size)
            )
        restarted = [label for label in tried if workload.restarts and tried[label][0] != FLOOR]
        records = race(entrants, waves, restarted)

    least = least_decoded(requests)
    report.table(
        workload.title,
        ["", "Flash", "Decoded", "First token, ms", "95th", "Request, ms", "Tokens/s", "Peak MB"],
        (_row(*tried[label], record, least) for label, record in records.items()),
    )
    best = {
        name: min((records[label] for label in labels), key=lambda record: sum(record.seconds))
        for name, labels in itertools.groupby(tried, lambda label: tried[label][0])
    }
    return best, list(_targets(workload, best))


def _row(name: str, flash: bool, record: Record, least: int) -> list[object]:
    return [
        name,
        "on" if flash else "off",
        f"{record.decoded / least:.2f}x",
        report.milliseconds(record.first_tokens),
        round(1000 * np.quantile(record.first_tokens, 0.95)),
        report.milliseconds([each[-1] for result in record.results for each in result.arrivals])
        if len(record.results[0].arrivals) > 1
        else report.milliseconds(record.seconds),
        f"{record.tokens_a_second:.1f}",
        "" if name == FLOOR else record.peak_bytes // 10**6,
    ]


def best_peer(records: dict[str, Record], among: Iterable[str] = _ALL) -> str | None:
    peers = [name for name in among if name in records and name not in _NO_PEERS]
    return min(peers, key=lambda name: sum(records[name].seconds), default=None)


def _targets(workload: Workload, records: dict[str, Record]) -> Iterator[bool]:
    wanted = [
        (OURS, best_peer(records), ", the best peer", 1.0),
        (OUR_SERVER, best_peer(records, SERVER_PEERS), ", the best server", 1.0),
        (OURS, FLOOR, "", 1.05),
        *([(OUR_SERVER, LLAMA_SERVER, "", 0.5)] if workload.does_less else []),
    ]
    for ours, theirs, which, most in wanted:
        if ours in records and theirs in records:
            ratios = records[ours].against(records[theirs])
            yield report.target(f"{ours}, against {theirs}{which}", median(ratios), most, ratios)
