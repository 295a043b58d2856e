"""Our routing rule, behind Ray's `RequestRouter`."""

from __future__ import annotations

from array import array
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from llamaprefix.core.routing import Route, Router


class PrefixRouter(RequestRouter):
    """A call's `route` argument has the fingerprints. One with `stores=False` leaves no trace.

    It counts the queues itself. Ray's count is a replica's last answer, which may include a call
    that has since ended, and each of our broadcasts keeps that answer from expiring.
    """

    queue_len_response_deadline_s = 1.0  # after Ray's tenth, a busy replica would lose its chats

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rule = Router[ReplicaID]()
        self._serials: dict[ReplicaID, int] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        self._read_reports(replicas)
        route = Route()
        if pending_request is not None:
            route = pending_request.kwargs.get("route", route)
            pending_request.routing_context.should_backoff = True  # if all are full
        return [[replicas[name]] for name in self._rule.rank(route, replicas)]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """Ray's hook `on_request_routed` comes a round trip later, when a burst has long passed."""
        replica = await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        request, arguments = pending_request.metadata.internal_request_id, pending_request.kwargs
        route, stores = arguments.get("route", Route()), arguments.get("stores", False)
        self._rule.sent(replica.replica_id, request, route, stores=stores)
        return replica

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._rule.ended(replica_id, internal_request_id)

    def _read_reports(self, replicas: dict[ReplicaID, RunningReplica]) -> None:
        serials = {name: each.routing_stats.get("serial", 0) for name, each in replicas.items()}
        for name, serial in serials.items():
            if serial != self._serials.get(name, 0):
                self._rule.report(name, frozenset(array("Q", replicas[name].routing_stats["held"])))
        self._serials = serials
