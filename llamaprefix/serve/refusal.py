"""An error in OpenAI's shape."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status

    def body(self) -> dict[str, Any]:
        status, message, param, code = self.args[:4]
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        message = f"{param}: {message}" if param else message
        return {"error": {"message": message[:1000], "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a request can bring half a surrogate pair, which UTF-8 can't carry back."""
    return Response(json.dumps(body), status, headers, "application/json")
