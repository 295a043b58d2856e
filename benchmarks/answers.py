"""Whether a real model still answers rightly from moved state, for each number of repaired tokens.

Every answer is one word, which the reply is made to begin with.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from rich.progress import track

import llamaprefix
from benchmarks import report
from benchmarks.race import apart
from benchmarks.script import Script
from llamaprefix.core import splicing
from llamaprefix.testing import smollm2

_REPAIRS = (0, 16, 32)
_VALUES = 56
_CHANGED, _FOLLOWS = "a changed value", "what follows from it"
_CAPITALS = {
    "Paris": "France",
    "Rome": "Italy",
    "Madrid": "Spain",
    "Berlin": "Germany",
    "Tokyo": "Japan",
    "Cairo": "Egypt",
    "Athens": "Greece",
    "Oslo": "Norway",
    "Lisbon": "Portugal",
    "Warsaw": "Poland",
}
_RULES = (
    "You help with travel. The customer is now in {city}. Use that place whenever a question "
    "depends on where they are. Give prices in the local currency, and times by the local clock. "
    "Suggest sights near them, and keep each answer short. Never book anything without asking. "
    "If they want to travel on, name the nearest station or airport of that city first. Warn them "
    "of public holidays in that country, when shops may be closed. If they are lost, tell them how "
    "to ask for the way in the language that is spoken there. Do not guess at opening hours."
)


class _Question(NamedTuple):
    kind: str
    prompt: list[int]  # it goes on from its case's `after`
    right: str
    old: str  # the answer before the edit


class _Case(NamedTuple):
    before: list[int]
    after: list[int]
    questions: list[_Question]


def after_an_edit() -> None:
    model = apart(smollm2, "1.7B")
    script, rng = Script(model), random.Random(0)
    cases = list(_changed_values(script, rng))
    settings: dict[str, Any] = {"n_ctx": 1024, "n_threads": os.cpu_count(), "verbose": False}
    counts: Counter[tuple[str, int, str]] = Counter()
    with contextlib.ExitStack() as stack:
        exact, moving = (
            stack.enter_context(
                contextlib.closing(llamaprefix.Llama(model, prefix_cache=c, **settings))
            )
            for c in ({}, {"shift": "across_chats"})
        )
        for case in track(cases, "Asking", console=report.notes, transient=True):
            known = [each for each in case.questions if _word(exact, each.prompt) == each.right]
            llm = moving.with_cache(namespace=str(case.before))
            llm.prefix_cache.warm(case.before)
            for repaired in _REPAIRS:
                with mock.patch.object(splicing, "REPAIRED", repaired):
                    llm.create_completion(case.after, max_tokens=1)
                for each in known:
                    assert llm.prefix_cache.lookup(each.prompt).approximate
                    word = _word(llm, each.prompt)
                    counts[each.kind, repaired, "asked"] += 1
                    counts[each.kind, repaired, "right"] += word == each.right
                    counts[each.kind, repaired, "old"] += word == each.old
                llm.prefix_cache.forget(case.after)
    rows = [
        [kind, repaired, *(counts[kind, repaired, what] for what in ("asked", "right", "old"))]
        for kind, repaired in itertools.product((_CHANGED, _FOLLOWS), _REPAIRS)
    ]
    columns = ["Question on", "Repaired", "Right when cold", "Still right", "The old answer"]
    report.table("Answers from moved state, on SmolLM2-1.7B", columns, rows)


def _changed_values(script: Script, rng: random.Random) -> Iterator[_Case]:
    for old, new in rng.sample(list(itertools.permutations(_CAPITALS, 2)), _VALUES):
        before, after = (_RULES.format(city=city) for city in (old, new))
        city = _asking(script, after, "Which city am I in?", "You are in")
        country = _asking(script, after, "Which country am I in?", "The country you are in is")
        questions = [
            _Question(_CHANGED, city, new, old),
            _Question(_FOLLOWS, country, _CAPITALS[new], _CAPITALS[old]),
        ]
        yield _Case(_opening(script, before), _opening(script, after), questions)


def _opening(script: Script, rules: str) -> list[int]:
    text = script.format([{"role": "system", "content": rules}, {"role": "user", "content": "|"}])
    return script.tokenize(text.rpartition("\n|")[0])


def _asking(script: Script, rules: str, question: str, begun: str) -> list[int]:
    chat = [{"role": "system", "content": rules}, {"role": "user", "content": question}]
    return script.tokenize(script.format(chat) + begun)


def _word(llm: llamaprefix.Llama, prompt: list[int]) -> str:
    reply: Any = llm.create_completion(prompt, max_tokens=1, temperature=0)
    return str(reply["choices"][0]["text"]).strip()
