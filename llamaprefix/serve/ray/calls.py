"""Calls that every replica must get."""

from __future__ import annotations

from typing import Any, TypeVar

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from llamaprefix.serve.refusal import Refusal

T = TypeVar("T")

GONE = (RayActorError, DeploymentUnavailableError)


async def ask_all(replicas: Any, method: str, *args: Any, must: bool = False) -> list[Any]:
    """With `must`, a replica that can't be reached is an error, since it may come back."""
    try:
        outcomes = await replicas.broadcast(method, *args).results_async(return_exceptions=True)
    except GONE:
        outcomes = []
    replies = [each for each in outcomes if not isinstance(each, GONE)]
    for each in replies:
        if isinstance(each, Exception) and not isinstance(each, Refusal):
            raise each
    if not replies or (must and len(replies) < len(outcomes)):
        raise Refusal(503, "a replica did not answer; send it again", None, "replica_died")
    return replies


def unless_refused(reply: T | Refusal) -> T:
    if isinstance(reply, Refusal):
        raise reply
    return reply
