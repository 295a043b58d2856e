"""A damaged, full or read-only store never fails a request or gives a wrong answer."""

import contextlib
import random
import resource
import shutil
import sqlite3

import pytest

from llamaprefix import StoreError
from llamaprefix.store import directory as directory_module
from llamaprefix.store import files
from llamaprefix.testing import KINDS
from tests.support import ask, text

pytestmark = pytest.mark.heals
PROMPTS = [text(0, 300) + text(1, 50), text(0, 300) + text(2, 50)]


@pytest.fixture
def trials(start, folder, tmp_path):
    """Runs `damage` on a fresh copy of a small store, and sees that it is a miss and heals."""

    def all_hit(kind):
        llm = start(kind, n_ctx=512)
        decoded = [ask(llm, prompt, max_tokens=1).decoded for prompt in PROMPTS]
        llm.close()
        return decoded == [1, 1]

    def trials(kind, damages):
        assert not all_hit(kind)
        shutil.copytree(folder, tmp_path / "sound")
        misses = 0
        for damage in damages:
            shutil.rmtree(folder)
            shutil.copytree(tmp_path / "sound", folder)
            damage()
            missed = not all_hit(kind)
            misses += missed
            # Damage that only a later write runs into takes one more start to heal.
            assert not missed or all_hit(kind) or all_hit(kind)
        return misses

    return trials


def flip(path, rng, within=None):
    data = bytearray(path.read_bytes())
    data[rng.choice(within or range(len(data)))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def truncate(path, rng):
    path.write_bytes(path.read_bytes()[: rng.choice([0, 5, rng.randrange(path.stat().st_size)])])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_damage_to_any_file_of_state_is_a_logged_miss(trials, folder, kind, caplog):
    rng = random.Random(0)

    def swap(path, rng):
        shutil.copy(rng.choice([p for p in sorted(folder.rglob("*.state")) if p != path]), path)

    def damage(how, nth):
        paths = sorted(folder.rglob("*.state"))
        how(paths[nth * len(paths) // 4], rng)

    ways = (
        flip,
        truncate,
        swap,
        lambda path, rng: path.unlink(),
        lambda p, rng: flip(p, rng, range(24)),
    )
    assert (
        trials(kind, (lambda h=how, n=nth: damage(h, n) for how in ways for nth in range(4))) >= 8
    )
    assert "is damaged" in caplog.text and "can't be read" in caplog.text


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.sweep
def test_damage_to_the_index_is_a_logged_miss(trials, folder, kind, caplog):
    rng, index = random.Random(0), folder / "index.sqlite3"

    def flip_in_use():
        used = [offset for offset, byte in enumerate(index.read_bytes()) if byte]
        flip(index, rng, used)

    damages = [flip_in_use] * 60 + [lambda: truncate(index, rng)] * 8 + [index.unlink]
    assert trials(kind, damages) > 10
    assert "the store starts again" in caplog.text


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.sweep
def test_any_value_in_any_column_of_the_index_is_survived(trials, folder, kind):
    rng = random.Random(0)

    def damage(column, value):
        with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as db, db:
            db.execute(
                f"UPDATE objects SET {column} = ? WHERE id = ?", (value, rng.randrange(1, 5))
            )

    columns = ("parent", "page", "path", "start", "end", "bytes", "used")
    values = (None, -1, 2, 299, 2**62, "text", b"\0\0\0A")
    assert trials(kind, (lambda c=c, v=v: damage(c, v) for c in columns for v in values)) > 10


def test_any_content_of_the_pending_note_is_survived(trials, folder):
    rng = random.Random(0)
    notes = [
        rng.randbytes(rng.randrange(40)) + rng.choice([b"", b"1", b"9" * 30]) for _ in range(15)
    ]
    assert (
        trials("dense", (lambda n=note: (folder / "pending").write_bytes(n) for note in notes)) == 0
    )


@contextlib.contextmanager
def no_file_may_pass(size):
    """The kernel fails writes part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [1000, 100_000], ids=["not even the index", "not a block"])
def test_a_full_disk_fails_no_request_and_loses_nothing(start, folder, room, caplog, capfd):
    llm = start()
    ask(llm, PROMPTS[0])
    assert llm.prefix_cache.flush()
    with capfd.disabled(), no_file_may_pass(room):
        for seed in (3, 4):
            ask(llm, text(seed, 300))
        assert not llm.prefix_cache.flush()
        assert len(list(folder.rglob("*.state"))) == 2
    assert caplog.text.count("not being saved to disk") == 1
    assert llm.prefix_cache.flush()
    assert [ask(start(), prompt).decoded for prompt in (PROMPTS[0], text(3, 300))] == [1, 1]


def test_a_directory_that_turns_read_only_still_serves(start, monkeypatch):
    first, llm, connect = start(), start(), sqlite3.connect
    ask(first, PROMPTS[0])
    first.close()

    def refuse(path, flags):
        raise PermissionError(30, "Read-only file system", str(path))

    # Permissions don't bind root, so the two ways of opening a file are made read-only instead.
    monkeypatch.setattr(
        sqlite3, "connect", lambda name, *a, **k: connect(name.replace("=rw", "=ro"), *a, **k)
    )
    for module in (files, directory_module):
        monkeypatch.setattr(module, "private", refuse)
    assert ask(llm, PROMPTS[1]).cached == 300
    assert not llm.prefix_cache.flush()
    assert ask(llm, PROMPTS[0]).report.disk_tokens > 0
    with pytest.raises(StoreError):
        llm.prefix_cache.forget(PROMPTS[0])
    with pytest.raises(StoreError):
        start()


def test_a_directory_that_is_deleted_is_made_again(start, folder):
    llm = start()
    ask(llm, PROMPTS[0])
    llm.prefix_cache.flush()
    with llm._prefix_loaded.backend.manager.writer.paused():
        shutil.rmtree(folder.parent)
    assert llm.prefix_cache.flush()
    assert ask(start(), PROMPTS[0]).decoded == 1
