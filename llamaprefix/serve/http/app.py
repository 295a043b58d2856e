"""The routes."""

from __future__ import annotations

import time
from dataclasses import replace
from importlib.metadata import version
from typing import get_args

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import AliasChoices, Field
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from llamaprefix.chat.events import Json
from llamaprefix.serve.http.answer import Answer
from llamaprefix.serve.http.gate import Gate, Rules, too_large
from llamaprefix.serve.http.responses import json_response, refused
from llamaprefix.serve.ops.metrics import Metrics
from llamaprefix.serve.ops.page import add_page
from llamaprefix.serve.protocols import Asking
from llamaprefix.serve.protocols.bodies import Prompted, Salted
from llamaprefix.serve.protocols.chat import Chat
from llamaprefix.serve.protocols.completions import Completion
from llamaprefix.serve.protocols.messages import Messages
from llamaprefix.serve.protocols.responses import Responses
from llamaprefix.serve.query import Query
from llamaprefix.serve.refusal import FAILED, Refusal, refusing
from llamaprefix.serve.service import Action, Service

_PREFIXES = ("/v1", "", "/v1/v1")  # clients differ on whether a base URL ends with /v1
_UNIONS = ("prompt", "tool_choice")


class Tokenize(Prompted):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))


class Clear(Salted):
    all_salts: bool = False


def make_app(service: Service, rules: Rules) -> FastAPI:
    # FastAPI's documentation pages would load their scripts from another host.
    app = FastAPI(
        title="llamaprefix", version=version("llamaprefix"), docs_url=None, redoc_url=None
    )
    metrics = Metrics()
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=rules.max_body)
    app.add_middleware(Gate, rules=rules, metrics=metrics)
    if origins := rules.cors_origins:
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])

    async def refuse(request: Request, error: Exception) -> Response:
        return refused(_as_refusal(error, rules), request.scope["path"])

    for kind in (Refusal, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> Response:
        if service.failure:
            raise Refusal(503, "the device has failed; the log has the cause", code="device_failed")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus(request: Request) -> Response:
        tenant = request.scope["tenant"]
        page = metrics.page(tenant, {} if tenant.id else await service.stats())
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.post("/tokenize")
    async def tokenize(body: Tokenize, request: Request) -> Response:
        tokens = await service.tokens(request.scope["tenant"], _asked(body, rules))
        return json_response({"tokens": tokens, "count": len(tokens)})

    def add_cache_route(action: Action) -> None:
        @app.post(f"/cache/{action}", name=action)
        async def act(body: Prompted, request: Request) -> Response:
            asked = _asked(body, rules)
            return json_response(await service.act(action, request.scope["tenant"], asked))

    @app.post("/cache/clear")
    async def clear(body: Clear, request: Request) -> Response:
        tenant = request.scope["tenant"]
        names_one = body.cache_salt is not None or body.salt(share_users=False) is not None
        if body.all_salts and (names_one or not tenant.id):
            raise Refusal(400, "it needs an API key, and no cache_salt or user", "all_salts")
        salt = None if body.all_salts else body.salt(share_users=rules.share_users) or ""
        return json_response(await service.clear(tenant, salt))

    api = APIRouter()
    _add_generation(api, service, rules)
    _add_models(api, service)
    for prefix in _PREFIXES:
        app.include_router(api, prefix=prefix, include_in_schema=prefix == "/v1")
    for action in get_args(Action):
        add_cache_route(action)
    add_page(app, service, rules)
    return app


def _asked(body: Asking | Prompted, rules: Rules) -> Query:
    with refusing("messages"):
        return replace(body.request(), salt=body.salt(share_users=rules.share_users))


def _add_generation(app: APIRouter, service: Service, rules: Rules) -> None:
    async def generate(body: Asking, request: Request) -> Response:
        asked = _asked(body, rules)
        answer = Answer(asked, body.writer(service.model), request.scope["record"])
        return await answer.response(service.generate(request.scope["tenant"], asked))

    @app.post("/chat/completions")
    async def chat_completions(body: Chat, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/completions")
    async def completions(body: Completion, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/responses")
    async def responses(body: Responses, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/messages")
    async def messages(body: Messages, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/messages/count_tokens")
    async def count_tokens(body: Messages, request: Request) -> Response:
        tokens = await service.tokens(request.scope["tenant"], _asked(body, rules))
        return json_response({"input_tokens": len(tokens)})


def _add_models(app: APIRouter, service: Service) -> None:
    """With OpenAI's fields and Anthropic's, and the context under the names that clients read."""
    name, now = service.model, time.time()
    model = {"id": name, "object": "model", "created": int(now), "owned_by": "local"}
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
    model |= {"type": "model", "display_name": name, "created_at": created}

    async def described() -> Json:
        n_ctx = await service.n_ctx()
        return model | dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), n_ctx)

    @app.get("/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": name, "last_id": name}
        return json_response({"object": "list", "data": [await described()], **page})

    @app.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise Refusal(404, f"the only model is {name}", "model", "model_not_found")
        return json_response(await described())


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
    return FAILED


def _name_the_field(problem: Json) -> Refusal:
    if problem["type"] == "json_invalid":
        return Refusal(400, f"the body is not valid JSON: {problem['ctx']['error']}")
    path = problem["loc"][1:]
    if not path and problem["type"] != "value_error":
        return Refusal(400, "the body must be a JSON object, sent as application/json")
    if path and path[0] in _UNIONS:  # the rest names a member of their union
        path = path[:1]
    return Refusal(400, problem["msg"], ".".join(map(str, path)) or None)
