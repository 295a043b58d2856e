"""The chat templates in llama.cpp's source, from `scripts/templates`, and chats for them."""

import functools
import json
import re
import sys
from pathlib import Path

import pytest

from llamaprefix.chat.events import as_message, tool_call
from llamaprefix.chat.parse.markers import Marker, shared_atoms
from llamaprefix.chat.parse.parser import Parser
from llamaprefix.chat.parse.probing import learn
from llamaprefix.chat.render.formats import JinjaFormat
from llamaprefix.chat.render.messages import for_template
from llamaprefix.chat.render.template import Template
from tests.support import user

FOLDER = Path(sys.prefix, "templates")
_NO_CHATS = re.compile("-tts|-ASR|translategemma")  # they take speech, or a form of their own
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not _NO_CHATS.search(path.stem))
needs_templates = pytest.mark.skipif(not NAMES, reason="run scripts/templates first")

TYPES = {"city": "string", "days": "integer", "scale": "number", "fresh": "boolean"}
TYPES |= {"tags": "array", "more": "object", "note": "string"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": SCHEMA}}
    for name in ("weather", "weather_map")
]
QUESTION = user("How is Oslo today")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def assistant(content="", *arguments, thought=None):
    """With a call for each of `arguments`."""
    names = [tool["function"]["name"] for tool in TOOLS]
    calls = [
        tool_call(f"abcdefgh{n}", names[n % 2], json.dumps(each, ensure_ascii=False))
        for n, each in enumerate(arguments)
    ]
    message = {"role": "assistant", "content": content, "reasoning_content": thought}
    return {key: value for key, value in (message | {"tool_calls": calls}).items() if value != []}


def results(message):
    calls = message.get("tool_calls")
    answers = [{"role": "tool", "tool_call_id": c["id"], "content": "sunny"} for c in calls or ()]
    return answers or [user("Thanks")]


def meaning(message):
    """All of a message but its ids and the spacing of its arguments."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return message.get("reasoning_content") or "", message["content"] or "", calls


class Real:
    """One template, as it renders and as we parse it."""

    def __init__(self, name, eos="</s>"):
        self.template = Template(JinjaFormat(source(name), "<s>", eos))
        self.syntax = learn(self.template)

    def render(self, messages, *, opens=True, tools=TOOLS):
        variables = {"add_generation_prompt": opens, "enable_thinking": True, "thinking": True}
        return self.template.render(list(map(for_template, messages)), tools, variables)

    def written(self, message):
        """The prompt, as far as the template keeps it before that reply, and the reply."""
        texts = self.render([QUESTION]), self.render([QUESTION, message], opens=False)
        asked, answered = (Marker.of(text.rpartition(QUESTION["content"])[2]) for text in texts)
        header = shared_atoms(asked, answered)
        reply = str(answered.tail(header))
        if header == len(asked):
            reply = reply.removeprefix(asked.gaps[-1])
        elif header:
            reply = reply.lstrip()
        prompt = texts[1][: len(texts[1]) - len(reply)]
        if self.syntax.thoughts is not None:
            opening, close = (str(marker).strip() for marker in self.syntax.thoughts)
            if close not in reply:  # some open a thought for the last message, and never close it
                prompt = (
                    prompt.rstrip().removesuffix(opening) if opening in prompt[-20:] else prompt
                )
            elif opening not in prompt[-99:] + reply:  # and some open one only in a prompt
                prompt = texts[0]
        return prompt, reply

    def events(self, prompt, pieces):
        tools = {tool["function"]["name"]: SCHEMA for tool in TOOLS}
        parser = Parser(self.syntax, self.syntax.start_after(prompt), tools)
        return [event for piece in pieces for event in parser.feed(piece)] + parser.finish()

    def parse(self, prompt, pieces):
        return as_message(self.events(prompt, pieces))


real = functools.cache(Real)


def cut(text, rng, longest=9):
    pieces, at = [], 0
    while at < len(text):
        pieces.append(text[at : (at := at + rng.randint(1, longest))])
    return pieces
