"""The deployments, for `serve run` and Serve config files."""

from __future__ import annotations

import logging
import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from llamaprefix.config import parse_size
from llamaprefix.errors import ConfigError
from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.http.gate import GRACE_SECONDS, Rules
from llamaprefix.serve.protocols.bodies import Prompted, Sampling
from llamaprefix.serve.ray.loopback import listen_like_the_node
from llamaprefix.serve.ray.replica import Replica
from llamaprefix.serve.ray.service import RayService
from llamaprefix.serve.settings import MAX_BODY, MAX_QUEUE, Defaults, Settings
from llamaprefix.serve.tenants import tenants_by_digest

log = logging.getLogger("llamaprefix")

OUR_ROUTER = "llamaprefix.serve.ray.router.PrefixRouter"
_REPORT_SECONDS = 2
_UNLIMITED = 10_000  # the gate limits requests, and answers as the single server does


class Arguments(BaseModel):
    """docs/replicas.md describes them."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str
    llama: dict[str, Any] = Field(default_factory=dict)
    cache: dict[str, Any] = Field(default_factory=dict)
    replicas: int = Field(1, ge=1)
    max_replicas: int | None = Field(None, ge=1)
    gpus_per_replica: float = Field(0, ge=0)
    max_body: int | str | None = None
    max_queue: int = Field(MAX_QUEUE, ge=1)
    allow_keyless: bool = False
    share_users: bool = False
    alias: str | None = None
    chat_template: str | None = None
    mmproj: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    sampling: Sampling = Field(default_factory=Sampling)
    shared_prompts: list[Prompted] = Field(default_factory=list)
    cors_origins: list[str] = Field(default_factory=list)


def build_app(arguments: dict[str, Any]) -> serve.Application:
    """The application builder. Keys come from the environment, to keep them out of the config."""
    given = Arguments.model_validate(arguments)
    names = "LLAMAPREFIX_API_KEYS", "LLAMAPREFIX_TENANTS"
    tenants = tenants_by_digest(*(os.environ.get(name, "").split() for name in names))
    if not (tenants or given.allow_keyless):
        raise ConfigError(
            "LLAMAPREFIX_API_KEYS is not set where Ray builds the application. Set it on the "
            "cluster or in runtime_env, or let anyone in with allow_keyless: true"
        )
    llama = {"n_threads": 1} | given.llama
    defaults = Defaults(
        alias=given.alias,
        chat_template=given.chat_template,
        chat_format=given.llama.get("chat_format"),
        mmproj=given.mmproj,
        template_kwargs=given.chat_template_kwargs,
        sampling=given.sampling.sampling(),
        shared=tuple(each.request() for each in given.shared_prompts),
    )
    most = given.max_replicas or given.replicas
    settings = Settings(given.model, llama, given.cache, len(set(tenants.values())), most, defaults)
    rules = Rules(
        tenants=tenants,
        metrics_key=os.environ.get("LLAMAPREFIX_METRICS_KEY") or None,
        max_body=parse_size("max_body", given.max_body or MAX_BODY),
        max_queue=given.max_queue,
        cors_origins=tuple(given.cors_origins),
        share_users=given.share_users,
    )
    replicas = bind_replicas(settings, given.replicas, given.gpus_per_replica, given.max_replicas)
    routes: Any = serve.deployment(
        serve.ingress()(Routes),
        name="Routes",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
    )
    application: serve.Application = routes.bind(replicas, settings, rules)
    return application


def bind_replicas(
    settings: Settings,
    count: int,
    gpus: float = 0,
    most: int | None = None,
    router: str = OUR_ROUTER,
) -> serve.Application:
    scaling: dict[str, Any] = {"num_replicas": count}
    if most is not None:
        target = settings.cache.get("parallel") or 8
        limits = {"min_replicas": count, "max_replicas": most, "target_ongoing_requests": target}
        scaling = {"autoscaling_config": limits}
    routing: dict[str, Any] = {
        "request_router_class": router,
        "request_routing_stats_period_s": _REPORT_SECONDS,
    }
    deployment: Any = serve.deployment(
        Replica,
        name="Replica",
        ray_actor_options={"num_cpus": settings.llama.get("n_threads") or 1, "num_gpus": gpus},
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
        request_router_config=RequestRouterConfig(**routing),
        **scaling,
    )
    application: serve.Application = deployment.bind(settings)
    return application


class Routes:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings, rules: Rules) -> None:
        listen_like_the_node()
        service = RayService(replicas, settings)
        if service.lack_of_tools:
            log.warning("%s, so a request with tools will be refused", service.lack_of_tools)
        self._app = make_app(service, rules)

    def __serve_build_asgi_app__(self) -> object:
        return self._app
