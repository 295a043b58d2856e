import html
import itertools
import re
import time
import types

from llamaprefix.cache import reporting
from tests.support import Chat, ask, system, text, user, words

HOSTILE = "<script>alert(1)</script>\x1b[2J\u202e"


def rows(picture):
    return [re.split(r"\s{2,}", line.replace("█", "")) for line in str(picture).split("\n")[2:]]


def test_the_tree_has_sizes_tiers_pins_and_hits(load, tmp_path, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=time.perf_counter, monotonic=lambda: now)
    monkeypatch.setattr(reporting, "time", clock)
    now = 0
    llm = load(cache={"directory": tmp_path})
    llm.prefix_cache.pin(text(0, 100))
    for seed, length in ((1, 50), (2, 30), (2, 30)):
        now += 100
        ask(llm, text(0, 100) + text(seed, length), 1)
    llm.prefix_cache.flush()
    picture = llm.prefix_cache.picture()
    assert str(picture).startswith("Conversations: 2. Tokens: 180, of which 130 are in the engine.")
    assert [row[-5:] for row in rows(picture)] == [
        ["namespace ''"],
        ["└─ 0 to 100", "100", "engine, RAM, disk, pinned", "3", "just now"],
        ["├─ 100 to 130", "30", "engine, RAM, disk", "1", "just now"],
        ["└─ 100 to 150", "50", "RAM, disk", "0", "3 min ago"],
    ]
    cells = re.findall(r"<td[^>]*>([^<]+)</td>", picture._repr_html_())
    assert [html.unescape(cell).strip() for cell in cells] == [
        c for row in rows(picture) for c in row if c
    ]


def test_text_appears_only_on_request_and_stays_text(load):
    llm = load().with_cache(namespace=HOSTILE)
    ask(llm, "secret " + HOSTILE)
    plain, worded = (llm.prefix_cache.picture(text=wanted) for wanted in (False, True))
    for view in (str, type(plain)._repr_html_):
        assert "secret" not in view(plain) and "secret" in view(worded)
        assert not {"\x1b", "\u202e"} & set(view(worded))
    assert "<script>" not in worded._repr_html_()


def test_a_namespace_sees_only_its_own_and_the_instance_all(load):
    llm = load()
    for name in ("red", "blue"):
        ask(llm.with_cache(namespace=name), [system(f"{name} rules")])
    assert "blue" not in str(llm.with_cache(namespace="red").prefix_cache.picture(text=True))
    assert all(
        f"{name} rules" in str(llm.prefix_cache.picture(text=True)) for name in ("red", "blue")
    )
    assert str(llm.with_cache().prefix_cache.picture()).startswith("Conversations: 0.")


def test_a_large_cache_is_cut_short(load):
    llm = load()
    for seed in range(40):
        Chat(llm, seed, words(0, 30)).turn(5, max_tokens=1)
    assert rows(llm.prefix_cache.picture())[-1][-1] == "└─ 28 more"


def test_more_counts_every_conversation_that_it_hides(load):
    llm = load()
    for first, second in itertools.product(range(20), range(3)):
        llm.prefix_cache.warm([33 + first, 33 + second, 65])
    shown = [row[-1] if len(row) < 4 else "" for row in rows(llm.prefix_cache.picture())]
    assert "└─ 24 more" in shown


def test_text_is_plain_and_tells_chats_apart_in_any_script(load):
    llm, questions = load(), ["Привет,\n как твои дела?", "Пример из учебника", "你好吗", "你她呢"]
    for question in questions:
        ask(llm, [system("Ты помощник. " * 9), user(question)], max_tokens=1)
    ask(llm.with_cache(namespace="alone"), [system("Be brief. " * 20), user("Where is Oslo?")])
    picture = str(llm.prefix_cache.picture(text=True))
    assert not {"\ufffd", "\\"} & set(picture.split("namespace ''")[1])
    assert "<|im_" not in picture
    for part in ("вет, как твои дела?", "мер из учебника", "好吗", "她呢", "Where is Oslo?"):
        assert part in picture


def test_the_shortest_question_is_shown(load):
    llm, questions = load(), ["Hi", "我的密码忘记了", "2+2?"]
    for name, question in enumerate(questions):
        ask(llm.with_cache(namespace=str(name)), [system("Be brief. " * 20), user(question)])
    picture = str(llm.prefix_cache.picture(text=True))
    assert all(question in picture for question in questions)
