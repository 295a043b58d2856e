"""A required or strict call is held to its schema, in each template's own form."""

import json

import jsonschema
import numpy as np
import pytest

from llamaprefix.chat.events import as_message
from llamaprefix.chat.options import ChatOptions, ToolChoice
from llamaprefix.chat.parse.syntax import After, Start
from llamaprefix.chat.prompter import Prompter
from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.vocabulary import Vocabulary
from tests.chat.templates import NAMES, needs_templates, source
from tests.support import EOS, stock

pytestmark = needs_templates

SMALL = {"type": "integer", "minimum": -3, "maximum": 12}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "days": {"anyOf": [SMALL, {"type": "null"}]},
        "fresh": {"type": "boolean"},
        "more": {"$ref": "#/$defs/More"},
        "tags": {"type": "array", "items": SMALL, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "More": {
            "type": "object",
            "properties": {"side": {"enum": ["up", "down"]}},
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("weather", "weather_map")]
REQUIRED = ChatOptions(tool_choice=ToolChoice("required"))


@pytest.fixture(scope="module")
def llm():
    return stock()


def random_reply(mask, rng, n_vocab):
    """Any token that the mask allows, and the end as soon as that is one."""
    tokens = []
    while (logits := mask(np.array(tokens), np.zeros(n_vocab, np.float32)))[EOS]:
        tokens.append(rng.choice(np.flatnonzero(logits == 0)))
        assert len(tokens) < 2000
    return tokens


@pytest.mark.parametrize("name", NAMES)
def test_whatever_the_mask_allows_is_a_valid_call(llm, name):
    vocabulary = Vocabulary(llm, Lifetime())
    dialect = Prompter(vocabulary, llm.tokenize, REQUIRED, source(name)).dialect(with_tools=True)
    rng, start = np.random.default_rng(0), Start(After.THOUGHT)
    for _ in range(6):
        tokens = random_reply(dialect.mask(start, FUNCTIONS, REQUIRED), rng, llm.n_vocab())
        reply = llm.detokenize(tokens, special=True).decode()
        parser = dialect.parser(start, FUNCTIONS, REQUIRED, is_masked=True)
        message = as_message(parser.feed(reply) + parser.finish())
        assert not message["content"] and message["tool_calls"], reply
        for call in message["tool_calls"]:
            jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
