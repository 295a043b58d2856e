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
    NGRAMS,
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
from benchmarks.script import SAMPLED_TOKENS, Request, Script, least_decoded
from benchmarks.servers import DidNotStart, Server

_LIBRARIES = (STOCK, RAM_CACHE, DISK_CACHE, FLOOR, OURS)
SERVER_PEERS = (LLAMA_SERVER, SLOT_FILES, SLOTS_IN_TURN, NGRAMS, EXAMPLE_SERVER)
_ALL = (*_LIBRARIES, *SERVER_PEERS, OUR_SERVER)
_NO_PEERS = (FLOOR, OURS, OUR_SERVER)


@dataclass(frozen=True)
class Workload:
    title: str
    requests: Callable[[Script], Iterable[Request]]
    setup: dict[str, Any] = field(default_factory=dict)
    at_once: int = 1
    restarts: bool = False
    looks_alike: bool = False  # llama-server would send every chat to one slot
    repeats: bool = False  # each reply is one word over and over, so a draft is always right
    most: float = 1.0  # of the best server's time
    lead: float | None = None  # the most of llama-server's time, where it lacks something by design


def catalogue(agent_log: Path | None) -> dict[str, Workload]:
    chats = workloads.interleaved
    every = {
        "interleaved": Workload("Four users in turn", partial(chats, turns=5), {"slots": 4}),
        "side": Workload("A chat and its titles", workloads.side_requests, {"slots": 2}),
        "crowd": Workload(
            "More chats than fit as copies",
            partial(chats, rules=1000, opening=300, turns=3, users=8),
            {"n_ctx": 2048, "budget": 208 * 1024**2, "is_tight": True},
            lead=0.5,
        ),
        "agents": Workload(
            "Agent runs",
            lambda script: workloads.agents(script, agent_log or Path()),
            {"slots": 3},
            looks_alike=True,
        ),
        "edits": Workload("Regenerate and edit", workloads.edits, {"slots": 2}),
        "trimmed": Workload("A trimmed history", workloads.trimmed, {"shift": True}),
        "restart": Workload(
            "After a restart",
            partial(chats, opening=1400, turns=9, users=1),
            restarts=True,
            lead=0.5,
        ),
        "concurrent": Workload(
            "8 users at once",
            partial(chats, opening=250, turns=6, users=8),
            {"n_ctx": 1280, "slots": 8},
            at_once=8,
        ),
        "concurrent-32": Workload(
            "32 users at once",
            partial(chats, opening=100, turns=4, users=32),
            {"n_ctx": 768, "slots": 32},
            at_once=32,
        ),
        "one-user": Workload(
            "One user", partial(chats, turns=41, users=1, opening=250), {"n_ctx": 8192}
        ),
        "long": Workload(
            "A lone 6,000-token chat",
            partial(chats, opening=6000, turns=9, users=1),
            {"n_ctx": 8192},
            most=1.02,
        ),
        "long-4": Workload(
            "Four 4,000-token chats at once",
            partial(chats, opening=4000, turns=6),
            {"n_ctx": 5120, "slots": 4},
            at_once=4,
        ),
        "no-reuse": Workload("Nothing to reuse", workloads.no_reuse, most=1.02),
    }
    return {name: each for name, each in every.items() if agent_log or name != "agents"}


def for_a_gpu() -> list[Workload]:
    chats, usual = workloads.interleaved, catalogue(None)
    return [
        usual["one-user"],
        usual["concurrent"],
        usual["concurrent-32"],
        Workload(
            "Six long chats in turn",
            partial(chats, opening=8000, turns=4, users=6),
            {"n_ctx": 9216, "slots": 6},
        ),
        usual["restart"],
        Workload(
            "Drafts that are always right",
            partial(chats, opening=250, turns=9, users=1, length=SAMPLED_TOKENS),
            repeats=True,
            lead=0.7,
        ),
    ]


@dataclass(frozen=True)
class Field:
    """Who takes part."""

    setup: Setup
    programs: dict[str, Path]  # of the servers that were given
    only: list[str]
    flash: tuple[bool, ...]  # a peer is tried with each of these, and its better one counts

    def names(self, workload: Workload) -> list[str]:
        left_out = {name for name in SERVER_PEERS if name not in self.programs}
        left_out |= {RAM_CACHE} if workload.restarts else {SLOT_FILES}
        left_out |= set() if workload.looks_alike else {SLOTS_IN_TURN}
        left_out |= set() if workload.repeats else {NGRAMS}
        left_out |= {FLOOR} if workload.at_once > 1 else set()
        return [name for name in _ALL if name not in left_out and name in (self.only or _ALL)]

    def kernels(self, name: str) -> tuple[bool, ...]:
        """The library keeps stock's default, and our server chooses for itself."""
        return {OURS: (False,), FLOOR: (False,), OUR_SERVER: (True,)}.get(name, self.flash)


def starts(name: str, program: Path, setup: Setup) -> bool:
    try:
        Server(name, program, setup, token_bytes(setup.model)).close()
    except DidNotStart as error:
        report.notes.print(str(error), markup=False)
        return False
    return True


def run(workload: Workload, field: Field) -> tuple[dict[str, Record], list[bool]]:
    setup, size = replace(field.setup, **workload.setup), token_bytes(field.setup.model)
    requests = list(workload.requests(Script(setup.model, sampled=not workload.repeats)))
    waves = [requests[i : i + workload.at_once] for i in range(0, len(requests), workload.at_once)]
    tried = {
        f"{name} {flash}": (name, flash)
        for name in field.names(workload)
        for flash in field.kernels(name)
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
        report.milliseconds([each[-1] for result in record.results for each in result.arrivals]),
        f"{record.tokens_a_second:.1f}",
        "" if name == FLOOR else record.peak_bytes // 10**6,
    ]


def best_peer(records: dict[str, Record], among: Iterable[str]) -> str | None:
    peers = [name for name in among if name in records and name not in _NO_PEERS]
    return min(peers, key=lambda name: sum(records[name].seconds), default=None)


def _targets(workload: Workload, records: dict[str, Record]) -> Iterator[bool]:
    wanted = [
        (OURS, best_peer(records, _LIBRARIES), ", the best library", workload.most),
        (OUR_SERVER, best_peer(records, SERVER_PEERS), ", the best server", workload.most),
        (OURS, FLOOR, "", 1.05),
        *([(OUR_SERVER, LLAMA_SERVER, "", workload.lead)] if workload.lead else []),
    ]
    for ours, theirs, which, most in wanted:
        if ours in records and theirs in records:
            ratios = records[ours].against(records[theirs])
            yield report.target(f"{ours}, against {theirs}{which}", median(ratios), most, ratios)
