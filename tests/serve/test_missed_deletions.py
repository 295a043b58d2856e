"""A host that was away during a deletion. tests/hosts.py runs this on two real Ray nodes."""

import asyncio
import contextlib

import pytest

from llamaprefix.dropin.llama import model_of
from llamaprefix.store.directory import Directory
from llamaprefix.store.ledger import Entry, Ledger, subjects_of
from tests.support import ask, is_in_memory, is_on_disk, optional, text

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own, on import
CHATS = {"red/ann": text(1, 300), "red/bob": text(2, 300), "blue/ann": text(3, 300)}


@pytest.mark.parametrize(("subject", "gone"), [(0, ["red/ann"]), (1, ["red/ann", "red/bob"])])
def test_a_replica_clears_what_it_missed_and_only_once(load, tmp_path, subject, gone):
    optional("ray")
    from llamaprefix.serve.ray.deletions import DoneDeletions

    owed = [Entry(subjects_of("red/ann")[subject], b"a server", 3)]
    for left in ({*CHATS} - {*gone}, {*CHATS}):  # the second life has the first one's ledger
        with contextlib.closing(load(cache={"directory": tmp_path})) as llm:
            for namespace, tokens in CHATS.items():
                ask(llm.with_cache(namespace=namespace), tokens)
            llm.prefix_cache.flush()
            asyncio.run(DoneDeletions(model_of(llm)).catch_up(owed))
            assert {name for name, tokens in CHATS.items() if is_in_memory(llm, tokens)} == left
        assert {name for name, tokens in CHATS.items() if is_on_disk(tmp_path, tokens)} == left


def test_ledgers_that_parted_each_lack_the_other_s_deletions(tmp_path):
    subject, directory = subjects_of("ann")[0], Directory.open(tmp_path)
    one, other = Ledger("ordered", directory), Ledger("done", None)
    for number in (1, 2):
        one.store(entries := [Entry(subject, b"first life", number)])
        one.add(entries)
    other.add([Entry(subject, b"second life", 2)])
    assert other.lacking(one.entries()) and one.lacking(other.entries())
    assert one.checksum != other.checksum
    assert Ledger("ordered", directory).checksum == one.checksum
    assert not Ledger("done", directory).entries()


@pytest.mark.parametrize(
    ("own", "node", "replicas", "share"),
    [
        ({"CPU": 1, "GPU": 1}, {"CPU": 64, "GPU": 4}, 8, (4, 1)),
        ({"CPU": 1, "GPU": 0.25}, {"CPU": 64, "GPU": 1}, 2, (2, 0.25)),
        ({"CPU": 8}, {"CPU": 16}, 6, (2, 0.5)),
    ],
)
def test_a_replica_s_share_follows_what_ray_reserved(own, node, replicas, share):
    optional("ray")
    from llamaprefix.serve.ray.replica import share_of

    assert share_of(own, node, replicas) == share
