"""One choice of a generation request, as blocking calls on the model."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from threading import Lock
from typing import Any

from llamaprefix.chat.messages import for_template
from llamaprefix.chat.renderer import REFUSALS
from llamaprefix.dropin.completion import completion_head, usage_of
from llamaprefix.dropin.llama import Llama
from llamaprefix.errors import (
    ClosedError,
    ContextOverflow,
    EmptyPromptError,
    PinError,
    SamplingError,
    StateError,
    StoreError,
)
from llamaprefix.serve import tool_calls
from llamaprefix.serve.bodies import Chat, Completion, Generation, Sampling, Tool
from llamaprefix.serve.constraints import Constraints
from llamaprefix.serve.logprobs import LogprobWriter
from llamaprefix.serve.refusal import Refusal
from llamaprefix.serve.tool_calls import Json


class Choice:
    """One reply to one prompt. It is made and read in one worker thread.

    `scoring` is a lock that the choices of a prompt share, so that only one scores it.
    """

    def __init__(
        self, llm: Llama, body: Generation, model: str, constraints: Constraints, scoring: Lock
    ) -> None:
        self._body = body
        self._model = model
        self._constraints = constraints
        self._scoring = scoring
        self._logprobs = None
        if body.n_top is not None:
            self._logprobs = LogprobWriter(llm, body.n_top, is_chat=isinstance(body, Chat))
        on_sample = self._logprobs.note if self._logprobs else None
        self._llm = llm._derive(on_sample=on_sample, looks_ahead=False)

    def replies(self) -> Iterator[Json]:
        """The reply, or a stream's chunks. The last one has the usage."""
        body = self._body
        with refusing(body.field):
            if isinstance(body, Chat):
                yield from self._chat(body)
            else:
                assert isinstance(body, Completion)
                yield from self._completion(body)

    def _chat(self, body: Chat) -> Iterator[Json]:
        messages, tools = body.plain()
        offered = tools if tools and body.tool_choice != "none" else ()
        names = {tool["function"]["name"] for tool in offered}
        reply: Any = self._llm.create_chat_completion(
            messages, tools=tools, **self._arguments(tools)
        )
        if body.stream:
            chunks = map(self._with_logprobs, reply) if self._logprobs else reply
            chunk: Json = {}
            for chunk in tool_calls.in_stream(chunks, names) if names else chunks:
                yield chunk
            calls = chunk["choices"][0]["delta"].get("tool_calls")
            last = chunk | {"choices": [], "usage": self._llm._latest_usage()}
        else:
            last = tool_calls.in_reply(self._with_logprobs(reply), names)
            calls = last["choices"][0]["message"].get("tool_calls")
        call = self._llm._prefix_frames.latest
        assert call.reply is not None
        text = tool_calls.parse(call.reply.text, names)[0] if calls else call.reply.text
        said = for_template({"role": "assistant", "content": text, "tool_calls": calls})
        self._llm._look_ahead(call, [*messages, said], {"tools": tools}, body.max_tokens)
        yield last

    def _completion(self, body: Completion) -> Iterator[Json]:
        llm, prompt = self._llm, body.plain()[0]
        echo, usage = self._echo(body, prompt)
        if body.max_tokens == 0:
            replies: Any = [echo | {"choices": [echo["choices"][0] | {"finish_reason": "length"}]}]
        else:
            reply: Any = llm.create_completion(prompt, **self._arguments(None))
            replies = map(self._with_logprobs, reply if body.stream else [reply])
            if body.echo:
                replies = _behind(echo, replies, streams=bool(body.stream))
        chunk: Json = {}
        for chunk in replies:
            if body.stream:
                yield chunk
        if body.max_tokens != 0:
            scored = {"prompt_tokens_details": usage["prompt_tokens_details"]} if usage else {}
            usage = (chunk.get("usage") or llm._latest_usage()) | scored
        yield chunk | {"choices": [] if body.stream else chunk["choices"], "usage": usage}

    def _echo(self, body: Completion, prompt: str | list[int]) -> tuple[Json, Json | None]:
        """A chunk with what is echoed of the prompt, and the usage if that took a decode."""
        llm, logprobs, report = self._llm, None, None
        text = prompt if isinstance(prompt, str) else ""
        if body.echo or self._logprobs or body.max_tokens == 0:
            tokens, _ = llm._renderer().request(prompt, None)
            if not len(tokens):
                raise EmptyPromptError("the prompt is empty")
            backend = llm._prefix_frames.backend
            text = text or backend.tokenizer.text(tokens)
            if body.echo and self._logprobs:
                with self._scoring:
                    options = llm._prefix_frames.latest.options
                    found, report = backend.scorer.whole(options, tokens, body.logprobs or 0)
                logprobs = self._logprobs.of_prompt(tokens.item(0), found)
            elif body.max_tokens == 0:
                report = llm.prefix_cache.warm(tokens)
            elif self._logprobs:
                self._logprobs.skip(text)
        choice = {
            "text": text if body.echo else "",
            "index": 0,
            "logprobs": logprobs,
            "finish_reason": None,
        }
        chunk = completion_head(self._model) | {"choices": [choice]}
        if report is None:
            return chunk, None
        cached = {"prompt_tokens_details": {"cached_tokens": report.cached_tokens}}
        return chunk, usage_of(report.prompt_tokens, 0) | cached

    def _arguments(self, tools: list[Json] | None) -> Json:
        body = self._body
        arguments = body.model_dump(include=set(Sampling.model_fields), exclude_none=True) | {
            "model": self._model,
            "stream": bool(body.stream),
            "seed": secrets.randbits(31) if body.seed is None else body.seed % (2**32 - 1),
        }
        schema, field = _schema(body, tools)
        if schema is not None:
            arguments["logits_processor"] = [self._constraints.processor(schema, field)]
        return arguments

    def _with_logprobs(self, reply: Json) -> Json:
        if self._logprobs is not None:
            choice, said = reply["choices"][0], self._llm._prefix_frames.latest.reply
            part = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            has_ended = choice["finish_reason"] is not None and not (said and said.has_met_a_stop)
            choice["logprobs"] = self._logprobs.of_text(
                part.get("content") or "", and_the_rest=has_ended
            )
        return reply


def _behind(echo: Json, replies: Iterator[Json], *, streams: bool) -> Iterator[Json]:
    """Put the echoed prompt before a stream's chunks, or into the one reply."""
    first, (echoed,) = next(replies), echo["choices"]
    if streams:
        yield from (first | {"choices": [echoed]}, first)
        yield from replies
        return
    choice = first["choices"][0]
    choice["text"] = echoed["text"] + choice["text"]
    for name, values in (echoed["logprobs"] or {}).items():
        choice["logprobs"][name][:0] = values
    yield first


@contextlib.contextmanager
def refusing(prompt_field: str) -> Iterator[None]:
    """Blame the field that an error comes from. Any other error is the server's own."""
    try:
        yield
    except SamplingError as error:
        raise Refusal(400, str(error), "logit_bias") from error
    except PinError as error:
        raise Refusal(409, str(error), prompt_field) from error
    except (ClosedError, StateError, StoreError) as error:
        raise Refusal(503, str(error)) from error
    except REFUSALS as error:
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        raise Refusal(400, str(error), prompt_field, code) from error


def _schema(body: Generation, tools: list[Json] | None) -> tuple[Json | None, str]:
    """What the reply must fit, if anything, and the field that says so."""
    choice = body.tool_choice if isinstance(body, Chat) else None
    if choice not in (None, "auto", "none"):
        functions = [tool["function"] for tool in tools or ()]
        if isinstance(choice, Tool):
            functions = [each for each in functions if each["name"] == choice.function.name]
        if not functions:
            raise Refusal(400, "tools has no such tool", "tool_choice")
        return tool_calls.schema_of_a_call(functions), "tools"
    wanted, field = body.response_format, "response_format"
    if wanted is None or wanted.type == "text":
        return None, field
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise Refusal(400, "this type needs a json_schema", field)
    schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
    return schema or {"type": "object"}, field
