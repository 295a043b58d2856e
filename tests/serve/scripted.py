"""The server's routes in this process, on a model that says what it is told."""

import contextlib
import json
import warnings

from llamaprefix.serve.http.app import make_app
from llamaprefix.serve.http.gate import Rules
from llamaprefix.serve.service import LocalService
from llamaprefix.serve.settings import Defaults, Settings
from tests.support import QUIET

with warnings.catch_warnings(action="ignore"):  # about which HTTP client it would rather have
    from starlette.testclient import TestClient

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT, ANSWER, RESULT = "Norway, probably.", "Bring your sunglasses.", "cloudless"
AGENT = {"": f"<think>\n{THOUGHT}\n</think>\n\n{CALL}", RESULT: ANSWER}


class Routes:
    def __init__(self, http, model):
        self.http, self.model = http, model

    def post(self, path, status=200, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        if not (body.get("stream") and status == 200):
            return reply.json()
        lines = (line.removeprefix("data: ") for line in reply.text.split("\n"))
        return [json.loads(line) for line in lines if line.startswith("{")]

    def chat(self, messages, status=200, **body):
        return self.post("/v1/chat/completions", status, messages=messages, **body)

    def message(self, messages, **body):
        return self.chat(messages, **body)["choices"][0]["message"]

    def prompt(self, messages, **body):
        """The text that a chat request gives the model."""
        self.chat(messages, **{"max_tokens": 1, **body})
        tokens = self.model.observers[0].prompt
        return self.model.vocabulary.detokenize(tokens, special=True).decode()


class _LastPrompt:
    def on_report(self, report):
        pass

    def on_sample(self, tokens, logits, report):
        self.prompt = tokens.tolist()


@contextlib.contextmanager
def routes(model, cache=None, defaults=None, n_ctx=8192, llama=(), **rules):
    """On the server's defaults."""
    arguments = {"n_ctx": n_ctx, **QUIET, **dict(llama)}
    settings = Settings(str(model), arguments, cache or {}, defaults=defaults or Defaults())
    with contextlib.closing(settings.load()) as loaded:
        loaded.observers.append(_LastPrompt())
        app = make_app(LocalService(loaded, settings), Rules(max_body=2**20, **rules))
        with TestClient(app, "http://localhost") as http:
            yield Routes(http, loaded)


def answering(message):
    """The message, and a result for each of its calls."""
    results = [{"role": "tool", "tool_call_id": c["id"]} for c in message["tool_calls"]]
    return [message, *(result | {"content": RESULT} for result in results)]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
