"""Prometheus metrics. Those of requests are labelled by key, and a key sees only its own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from llamaprefix.chat.events import Json
from llamaprefix.report import Stats
from llamaprefix.serve.tenants import Tenant

_COUNTERS = {
    "hits": "Requests that reused at least one token",
    "misses": "Requests that reused none",
    "evictions": "Spans and checkpoints given up for the RAM budget",
    "cached_tokens": "Prompt tokens reused",
    "decoded_tokens": "Prompt tokens decoded",
    "shift_tokens": "Prompt tokens reused by moving their state, which is approximate",
    "draft_tokens": "Guessed tokens that were verified",
    "accepted_tokens": "Guessed tokens that were right, each of which saved a step",
    "lookahead_tokens": "Tokens decoded while idle, for a chat's next turn",
}
_GAUGES = {
    "entries": "Conversations in memory",
    "engine_tokens": "Cells used",
    "engine_capacity": "Cells in the pool",
    "memory_bytes": "Use of the RAM tier",
    "memory_capacity": "Budget of the RAM tier, in bytes",
    "disk_bytes": "Use of the directory",
    "disk_capacity": "Budget of the directory, in bytes",
}
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self) -> None:
        self._requests = Counter(
            "llamaprefix_requests", "POST and refused requests", ["key", "status"], registry=None
        )
        self._tokens = Counter(
            "llamaprefix_tokens", "Tokens of finished requests", ["key", "kind"], registry=None
        )
        self._in_flight = Gauge(
            "llamaprefix_requests_in_flight", "Running or waiting", ["key"], registry=None
        )
        self._first_chunk = Histogram(
            "llamaprefix_first_chunk_seconds",
            "Time to a stream's first chunk",
            ["key"],
            buckets=_SECONDS,
            registry=None,
        )

    def count(self, tenant: Tenant, status: int) -> None:
        self._requests.labels(tenant.id, status).inc()

    def in_flight(self, tenant: Tenant) -> AbstractContextManager[object]:
        return self._in_flight.labels(tenant.id).track_inprogress()

    def note_first_chunk(self, tenant: Tenant, seconds: float) -> None:
        self._first_chunk.labels(tenant.id).observe(seconds)

    def note_usage(self, tenant: Tenant, usage: Json) -> None:
        self._tokens.labels(tenant.id, "prompt").inc(usage["prompt_tokens"])
        self._tokens.labels(tenant.id, "completion").inc(usage["completion_tokens"])
        for name, count in usage["prompt_tokens_details"].items():
            self._tokens.labels(tenant.id, name.removesuffix("_tokens")).inc(count)

    def page(self, tenant: Tenant, replicas: dict[str, Stats]) -> bytes:
        ours = (self._requests, self._tokens, self._in_flight, self._first_chunk)
        families = [copy.copy(family) for metric in ours for family in metric.collect()]
        for family in families if tenant.id else ():
            family.samples = [each for each in family.samples if each.labels["key"] == tenant.id]
        return generate_latest(_Collected([*families, *(_of_cache(replicas) if replicas else ())]))


def _of_cache(replicas: dict[str, Stats]) -> Iterator[Metric]:
    for kind, meanings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, meaning in meanings.items():
            family = kind(f"llamaprefix_cache_{name}", meaning, labels=["replica"])
            for replica, stats in replicas.items():
                family.add_metric([replica], getattr(stats, name))
            yield family
