"""The routes."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from importlib.metadata import version
from typing import get_args

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import Response, StreamingResponse

from llamaprefix.dropin.asynchronous import started
from llamaprefix.serve.bodies import Chat, Completion, Generation, Prompted
from llamaprefix.serve.gate import Gate, Rules, too_large
from llamaprefix.serve.metrics import Metrics
from llamaprefix.serve.page import add_page
from llamaprefix.serve.refusal import Refusal, json_response
from llamaprefix.serve.service import Action, Service, Tenant
from llamaprefix.serve.tool_calls import Json

log = logging.getLogger("llamaprefix")

_FAILED = Refusal(500, "the server failed; its log has the cause")


def make_app(service: Service, rules: Rules) -> FastAPI:
    # FastAPI's documentation pages would load their scripts from another host.
    app = FastAPI(
        title="llamaprefix", version=version("llamaprefix"), docs_url=None, redoc_url=None
    )
    metrics, created = Metrics(), int(time.time())
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=rules.max_body)
    app.add_middleware(Gate, rules=rules, metrics=metrics)

    async def refuse(request: Request, error: Exception) -> Response:
        return _as_refusal(error, rules).response()

    for kind in (Refusal, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: Chat, request: Request) -> Response:
        return await _generate(service, metrics, request.scope["tenant"], body)

    @app.post("/v1/completions")
    async def completions(body: Completion, request: Request) -> Response:
        return await _generate(service, metrics, request.scope["tenant"], body)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": service.model, "object": "model", "created": created, "owned_by": "local"}
        return json_response({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus(request: Request) -> Response:
        tenant = request.scope["tenant"]
        page = metrics.page(tenant, {} if tenant.id else await service.stats())
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    def add_cache_route(action: Action) -> None:
        @app.post(f"/cache/{action}", name=action)
        async def act(body: Prompted, request: Request) -> Response:
            return json_response(await service.act(action, request.scope["tenant"], body))

    for action in get_args(Action):
        add_cache_route(action)
    add_page(app, service)
    return app


async def _generate(
    service: Service, metrics: Metrics, tenant: Tenant, body: Generation
) -> Response:
    began = time.perf_counter()
    replies = await started(service.generate(tenant, body))  # so that an error gets its status
    if not body.stream:
        (reply,) = [each async for each in replies]
        metrics.note_usage(tenant, reply["usage"])
        return json_response(reply)
    metrics.note_first_chunk(tenant, time.perf_counter() - began)
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    events = _events(replies, metrics, tenant, wants_usage)
    return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")


async def _events(
    chunks: AsyncGenerator[Json, None], metrics: Metrics, tenant: Tenant, wants_usage: bool
) -> AsyncIterator[str]:
    try:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if "usage" in chunk:
                    metrics.note_usage(tenant, chunk["usage"])
                if wants_usage or "usage" not in chunk:
                    yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body())}\n\n"
    except Exception:
        log.exception("a stream failed")
        yield f"data: {json.dumps(_FAILED.body())}\n\n"


def _as_refusal(error: Exception, rules: Rules) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException(status_code=413):
            return too_large(rules)
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case RequestValidationError():
            return _name_the_field(error.errors()[0])
    return _FAILED


def _name_the_field(problem: Json) -> Refusal:
    if problem["type"] == "json_invalid":
        return Refusal(400, f"the body is not valid JSON: {problem['ctx']['error']}")
    path = problem["loc"][1:]
    if not path and problem["type"] != "value_error":
        return Refusal(400, "the body must be a JSON object, sent as application/json")
    if path and path[0] in ("prompt", "tool_choice"):  # the rest names a member of their union
        path = path[:1]
    return Refusal(400, problem["msg"], ".".join(map(str, path)) or None)
