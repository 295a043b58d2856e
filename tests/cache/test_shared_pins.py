"""One copy of a published prefix serves every namespace, and nothing else passes between them."""

import numpy as np
import pytest

from llamaprefix import ConfigError
from llamaprefix.cache.fingerprints import digest, route_of
from llamaprefix.core.sharing import SHARED
from llamaprefix.testing import KINDS
from tests.support import Meter, ask, is_on_disk, system, text, user, words

PIN, QUESTION = text(0, 300), text(1, 40)


def test_only_the_instance_can_share(load):
    llm = load()
    with pytest.raises(ConfigError, match="only the instance"):
        llm.with_cache().prefix_cache.pin(PIN, shared=True)
    with pytest.raises(ConfigError, match="reserved"):
        llm.with_cache(namespace=SHARED)
    llm.prefix_cache.pin(PIN)
    assert ask(llm.with_cache(namespace="a"), PIN + QUESTION).cached == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_a_hundred_namespaces_decode_and_hold_it_once(load, tmp_path, kind, flash):
    llm, pin = load(kind, {"directory": tmp_path}, n_ctx=2048, flash_attn=flash), text(0, 1000)
    with Meter() as meter:
        llm.prefix_cache.pin(pin, shared=True)
        for name in range(100):
            llm.with_cache(namespace=str(name))(pin + QUESTION, max_tokens=1)
    assert meter.decoded == 1000 + 100 * 40
    assert ask(llm.with_cache(namespace="7"), pin + QUESTION + text(2, 5)).decoded == 5
    assert llm.prefix_cache.flush()

    manager = llm._prefix_frames.backend.manager
    assert sum(len(span.tokens) for span in manager.state.tree.spans()) < 1000 + 101 * 40
    with manager.writer.disk.directory.reading() as index:
        assert index.scalar("SELECT sum(end - start) FROM objects") < 1000 + 101 * 40
    if kind != "recurrent":
        assert sum(cell.position == 500 for cell in llm.prefix_cache.cells()) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_finds_the_pin_and_what_each_namespace_added(load, tmp_path, kind):
    prompt = PIN + text(1, 400)
    for decoded in (len(prompt), 1):
        llm = load(kind, {"directory": tmp_path})
        with Meter() as meter:
            llm.prefix_cache.pin(PIN, shared=True)
        assert meter.decoded + ask(llm.with_cache(namespace="a"), prompt).decoded == decoded
        assert llm.with_cache(namespace="b").prefix_cache.lookup(prompt).matched_tokens == len(PIN)
        llm.close()
    assert ask(load(kind, {"directory": tmp_path}).with_cache(namespace="a"), prompt).cached == 0


def test_a_namespace_learns_nothing_of_another_beyond_the_pin(load):
    llm, rules = load(), system(words(0, 100))
    llm.prefix_cache.pin([rules], shared=True)
    ann, bob = (llm.with_cache(namespace=name) for name in ("ann", "bob"))
    ask(ann, [rules, user("secret " + words(1, 100))])
    report = ask(bob, [rules, user("public " + words(1, 100))]).report
    assert 100 < report.cached_tokens < 130 and report.reason == "extended"
    seen = f"{report} {report.diagnose()} {bob.prefix_cache.picture(text=True)}"
    assert "public" in seen and "shared pins" in seen and "secret" not in seen and "ann" not in seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["clear", "forget a start", "forget the pin", "forget a chat"])
def test_a_namespace_can_forget_its_own_and_not_the_pin(load, tmp_path, kind, how):
    llm = load(kind, {"directory": tmp_path})
    llm.prefix_cache.pin(PIN, shared=True)
    ann, bob = (llm.with_cache(namespace=name) for name in ("ann", "bob"))
    ask(ann, PIN + QUESTION)
    ask(bob, PIN + text(2, 40))
    ann.prefix_cache.pin(PIN).release()
    assert llm.prefix_cache.flush() and is_on_disk(tmp_path, QUESTION)

    prefixes = {"a start": PIN[:5], "the pin": PIN, "a chat": PIN + QUESTION[:9]}
    if how == "clear":
        ann.prefix_cache.clear()
    else:
        assert ann.prefix_cache.forget(prefixes[how.removeprefix("forget ")]) >= 40
    assert not is_on_disk(tmp_path, QUESTION) and is_on_disk(tmp_path, PIN)
    assert ask(bob, PIN + text(2, 40)).decoded == 1
    assert ask(ann, PIN + QUESTION).cached == len(PIN)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"store": False}, {"reuse": False}], ids=str)
def test_nothing_that_a_namespace_sends_becomes_shared(load, kind, options):
    llm = load(kind)
    llm.prefix_cache.pin(PIN, shared=True)
    for prompt in (PIN, PIN + QUESTION, PIN[:100] + QUESTION):
        ask(llm.with_cache(namespace="a", **options), prompt)
    spans = llm._prefix_frames.backend.manager.state.tree.spans()
    assert sum(len(span.tokens) for span in spans if span.namespace == SHARED) == len(PIN)


def test_the_longest_pin_serves_until_the_operator_lets_it_go(load):
    llm, longer = load(), PIN + text(5, 50)
    pins = [llm.prefix_cache.pin(prefix, shared=True) for prefix in (PIN, longer)]
    assert ask(llm.with_cache(namespace="a"), longer + QUESTION).cached == 350
    pins[1].release()
    llm.prefix_cache.stats()
    assert ask(llm.with_cache(namespace="b"), longer + QUESTION).cached == 300
    llm.prefix_cache.forget(PIN[:10])
    assert ask(llm.with_cache(namespace="b"), longer + QUESTION).cached == 0


def test_a_router_finds_the_replica_of_a_grafted_chat(load):
    llm, prompt = load(), PIN + text(1, 200)
    llm.prefix_cache.pin(PIN, shared=True)
    ask(llm.with_cache(namespace="a"), prompt)
    held = digest(llm._prefix_frames.backend.manager)
    assert held == set(route_of("a", np.array(prompt, np.int32)).prints)
