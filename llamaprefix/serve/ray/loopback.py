"""Keeping a local Ray to this machine. Ray has no settings for two of these, so we patch it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from llamaprefix.serve.http.gate import is_loopback


@contextlib.contextmanager
def starting_alone() -> Iterator[None]:
    """With its dashboard and usage reports off, Ray still starts the dashboard's process, which
    asks the clouds' metadata addresses where it is."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # its node's address is loopback
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server"),
    ):
        yield


def listen_like_the_node() -> None:
    """Call it as a replica starts. Serve then opens a port for it on every interface."""
    from ray.serve._private import replica

    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if is_loopback(address):
        module: Any = replica
        add_port, host = (
            module.add_port_to_grpc_server,
            f"[{address}]" if ":" in address else address,
        )
        module.add_port_to_grpc_server = lambda server, at: add_port(
            server, at.replace("[::]", host)
        )
