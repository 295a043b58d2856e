"""JSON as HTTP responses."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

from llamaprefix.serve.refusal import Refusal

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: object, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a request can bring half a surrogate pair, which UTF-8 can't carry back."""
    return Response(json.dumps(body), status, headers, "application/json")


def refused(refusal: Refusal, path: str) -> Response:
    body = refusal.for_anthropic() if "/messages" in path else refusal.for_openai()
    return json_response(body, refusal.status, _HEADERS.get(refusal.status))
