"""An error that is the client's to know of, and its shape in each protocol."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from llamaprefix.chat.events import Json
from llamaprefix.errors import (
    ArgumentError,
    ClosedError,
    ContextOverflow,
    PinError,
    PromptError,
    SamplingError,
    StateError,
    StoreError,
)

log = logging.getLogger("llamaprefix")

OVERFLOW = "context_length_exceeded"
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.message = (f"{param}: {message}" if param else message)[:1000]
        self.param = param
        self.code = code

    def for_openai(self) -> Json:
        status = self.status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> Json:
        kind = (_TYPES | _ANTHROPIC_TYPES).get(self.status, "invalid_request_error")
        kind = "api_error" if self.status >= 500 else kind
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}


FAILED = Refusal(500, "the server failed; its log has the cause")


@contextlib.contextmanager
def refusing(prompt_field: str) -> Iterator[None]:
    """Blame the field that an error comes from. Any other error is the server's own."""
    try:
        yield
    except ArgumentError as error:
        raise Refusal(400, error.problem, error.name) from error
    except SamplingError as error:
        raise Refusal(400, str(error), "logit_bias") from error
    except PinError as error:
        raise Refusal(409, str(error), prompt_field) from error
    except (ClosedError, StateError, StoreError) as error:
        log.error("a request failed: %s", error)
        raise Refusal(503, str(error)) from error
    except ContextOverflow as error:
        # Agents look for these words, Anthropic's and OpenAI's, to know when to compact a chat.
        message = (
            f"{error}; prompt is too long: {error.tokens} tokens > {error.n_ctx - 1} maximum. "
            f"This model's maximum context length is {error.n_ctx} tokens."
        )
        raise Refusal(400, message, prompt_field, OVERFLOW) from error
    except (PromptError, UnicodeEncodeError) as error:  # JSON can spell half a surrogate pair
        raise Refusal(400, str(error), prompt_field) from error
