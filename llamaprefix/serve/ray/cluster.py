"""Starting or joining a Ray, for `llamaprefix serve --replicas`."""

from __future__ import annotations

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator

import ray
from ray import serve

from llamaprefix.errors import ConfigError
from llamaprefix.serve.ray.application import OUR_ROUTER, bind_replicas
from llamaprefix.serve.ray.loopback import starting_alone
from llamaprefix.serve.ray.service import RayService
from llamaprefix.serve.settings import Settings


@contextlib.contextmanager
def local_or_joined(address: str | None, cpus: int, gpus: float = 0) -> Iterator[None]:
    """To the cluster at `address`, or to a new one that keeps to this machine."""
    if address is None:
        with starting_alone():
            ray.init(
                "local",
                num_cpus=max(cpus, os.cpu_count() or 1),
                object_store_memory=256 * 1024**2,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    else:
        ray.init(address, logging_level=logging.WARNING)
    try:
        if address is None and gpus > (found := count_gpus()):
            raise ConfigError(f"the replicas need {gpus:g} GPUs, but Ray finds {found:g}")
        yield
    finally:
        ray.shutdown()


def count_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


@contextlib.contextmanager
def deployed(
    settings: Settings, count: int, gpus: float = 0, router: str = OUR_ROUTER
) -> Iterator[RayService]:
    """The replicas last as long as the block, and flush to disk as they go."""
    serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
    name = f"llamaprefix-{uuid.uuid4().hex[:8]}"
    try:
        try:
            replicas = bind_replicas(settings, count, gpus, router=router)
            handle = serve.run(replicas, name=name, route_prefix=None)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ConfigError(f"the replicas did not start: {cause}") from error
        yield RayService(handle, settings)
    finally:
        serve.delete(name)
