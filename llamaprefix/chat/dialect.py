"""How to talk to one model: its template, the syntax of its replies, and its marker tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llama_cpp import llama_cpp as api

from llamaprefix.chat.events import Json
from llamaprefix.chat.grammar.limits import check_schemas
from llamaprefix.chat.grammar.replies import ReplyGrammar
from llamaprefix.chat.options import ChatOptions, with_thinking
from llamaprefix.chat.parse.parser import Parser
from llamaprefix.chat.parse.probing import learn, with_json_calls
from llamaprefix.chat.parse.syntax import After, Start, Syntax
from llamaprefix.chat.render import probes
from llamaprefix.chat.render.escaping import FLAG, Escaper, markers_of
from llamaprefix.chat.render.formats import Format
from llamaprefix.chat.render.messages import for_template, tool_for_template
from llamaprefix.chat.render.template import Template
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.engine.sampling import QuickProcessor
from llamaprefix.engine.vocabulary import Vocabulary
from llamaprefix.errors import TEMPLATE_FAULTS, ArgumentError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_UNFINISHED = "zqunfinished"  # shows where a message that is to be continued ends in the prompt
_EVERY_ROLE = [
    probes.said("system", probes.RULES),
    *probes.answered(probes.calling(reasoning_content=probes.THOUGHT)),
]


class Dialect:
    """Renders a chat for one model and template, and makes the parser and the mask for its reply.

    Making one probes the template, so it is kept for as long as the model. Any thread may call
    it, but never the engine loop's, and only while the model is open.
    """

    def __init__(self, vocabulary: Vocabulary, fill: Format) -> None:
        self.template = Template(fill)
        learnt = learn(self.template)
        self._has_tools = bool(learnt.forms)
        self.syntax = learnt if self._has_tools else with_json_calls(learnt)
        self._model = vocabulary.model
        written = fill.source + self.template.probe(_EVERY_ROLE)
        self.escaper = Escaper(markers_of(self._model.vocab, written))
        # A control token has no text in a reply, unless it is one of these.
        self.markers = {
            with_calls: self._special_tokens(self.syntax.tags(with_calls=with_calls))
            for with_calls in (False, True)
        }

    @property
    def lack_of_tools(self) -> str | None:
        if self._has_tools:
            return None
        if self.template.lists_tools or self.template.writes_calls:
            return "this model's chat template has tool calls in a form that can't be parsed"
        return "this model's chat template has no tools"

    def prompt(self, messages: Messages, tools: Sequence[Json] | None, options: ChatOptions) -> str:
        """With the flags that `escaper` needs to tokenize it."""
        chat, tools = list(map(for_template, messages)), list(map(tool_for_template, tools or ()))
        if not chat:
            raise ArgumentError("messages", "there must be at least one")
        prompt = self._render(self.escaper.flagged(chat), tools, options)
        if FLAG in prompt and "replace" in self.template.format.source:
            plain = self._render(chat, tools, options)  # flags may have hidden text to replace
            return plain if self.escaper.has_same_markers(plain, prompt) else prompt
        return prompt

    def _render(self, messages: list[Json], tools: Sequence[Json], options: ChatOptions) -> str:
        chat = [{k: v for k, v in each.items() if k != "images"} for each in messages]
        continues = _continues(chat, options)
        variables = with_thinking(options.template_kwargs)
        variables["add_generation_prompt"] = options.opens_reply and not continues
        if continues:
            chat[-1]["content"] += _UNFINISHED
        prompt = self.template.render(chat, tools, variables)
        if not prompt.isascii():  # a client that cuts text short can leave half a surrogate pair
            prompt = prompt.encode(errors="replace").decode()
        if not continues:
            return prompt
        prompt, found, _ = prompt.rpartition(_UNFINISHED)
        if not found:
            raise ArgumentError("messages", "the template drops the message that is to go on")
        return prompt

    def start(self, prompt: str, messages: Messages, options: ChatOptions) -> Start:
        if not _continues(messages, options):
            return self.syntax.start_after(prompt)
        if options.schema is not None:
            raise ArgumentError(options.schema.field, "a message can't be continued to a schema")
        return Start(After.TEXT)

    def callable(
        self, messages: Messages, tools: Sequence[Json] | None, options: ChatOptions
    ) -> list[Json]:
        """The functions that the reply may call.

        A template without tools can still be forced to call one, and then be given the result.
        """
        mode, names = options.tool_choice
        functions = [tool["function"] for tool in tools or () if mode != "none"]
        functions = [each for each in functions if names is None or each["name"] in names]
        if mode == "required" and not functions:
            raise ArgumentError("tool_choice", "tools has no such tool")
        is_forced = mode == "required" or messages[-1]["role"] == "tool"
        if functions and self.lack_of_tools and not is_forced:
            raise ArgumentError("tools", self.lack_of_tools)
        return functions

    def parser(
        self, start: Start, functions: list[Json], options: ChatOptions, *, is_masked: bool
    ) -> Parser:
        tools = {function["name"]: function.get("parameters") or {} for function in functions}
        parallel = options.parallel_calls
        return Parser(self.syntax, start, tools, parallel=parallel, only_native=is_masked)

    def mask(
        self, start: Start, functions: list[Json], options: ChatOptions, *, is_chat: bool = True
    ) -> QuickProcessor | None:
        """None if the reply is free."""
        schema, is_strict = options.schema, any(each.get("strict") for each in functions)
        if not (schema or is_strict or options.tool_choice.mode == "required"):
            return None
        from llamaprefix.chat.grammar.constraints import Mask

        field = schema.field if schema else "tools"
        schemas: list[Any] = [schema and schema.value, *(f.get("parameters") for f in functions)]
        try:
            check_schemas(schemas)
            syntax = self.syntax if is_chat else Syntax()
            grammar = ReplyGrammar(syntax, functions, options, self._ends_reply).text(start)
            return Mask(self._guided_vocabulary, grammar, field)
        except ArgumentError:
            raise
        except TEMPLATE_FAULTS as error:
            raise ArgumentError(field, f"the schema can't be read: {error}") from error

    @cached_property
    def _guided_vocabulary(self) -> LLTokenizer:
        from llamaprefix.chat.grammar.constraints import guided_vocabulary

        return guided_vocabulary(self._model.vocab, self.markers[True])

    def _special_tokens(self, texts: set[str]) -> frozenset[int]:
        found = (self._model.tokenize(text.encode(), add_bos=False, special=True) for text in texts)
        vocab = self._model.vocab
        return frozenset(t for ids in found for t in ids if api.llama_vocab_is_control(vocab, t))

    def _ends_reply(self, atom: str) -> bool:
        vocab = self._model.vocab
        return any(api.llama_vocab_is_eog(vocab, token) for token in self._special_tokens({atom}))


def _continues(messages: Messages, options: ChatOptions) -> bool:
    return options.continues and messages[-1]["role"] == "assistant"
