"""Every later release must read what format 1 wrote.

The store is built here from docs/disk.md alone, with stock `Llama` and none of our writing code.
Never change this test to follow a change of format.
"""

import contextlib
import ctypes
import hashlib
import json
import sqlite3
import struct

import pytest
import xxhash
from llama_cpp import llama_cpp as api

from tests.support import ask, stock, text

SCHEMA = """
    CREATE TABLE objects (
        id INTEGER PRIMARY KEY, parent INTEGER, page BLOB, path BLOB, start INTEGER, end INTEGER,
        warmed INTEGER, address BLOB, model BLOB, scope BLOB, bytes INTEGER, used INTEGER);
    CREATE TABLE total (bytes INTEGER);
    CREATE TABLE models (model BLOB PRIMARY KEY, name TEXT) WITHOUT ROWID;
    CREATE TABLE weights (identity TEXT PRIMARY KEY, digest BLOB) WITHOUT ROWID;
"""
FACTS = {
    "attention_type": -1,
    "deterministic": False,
    "engine": ["0.3.38", api.LLAMA_STATE_SEQ_VERSION, "little"],
    "environment": [None, None],
    "flash_attn_type": 0,
    "long_rope": False,
    "lora_scale": None,
    "overrides": {},
    "rope_freq_base": 0.0,
    "rope_freq_scale": 0.0,
    "rope_scaling_type": -1,
    "type_k": 1,
    "type_v": 1,
    "yarn_attn_factor": 1.0,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_ext_factor": -1.0,
    "yarn_orig_ctx": 0,
}


def h(*parts):
    framed = b"".join(struct.pack(">Q", len(part)) + part for part in parts)
    return hashlib.blake2b(framed, digest_size=16).digest()


def state(kind, tokens, start, end):
    llm = stock(kind)
    llm.eval(tokens[:end])
    flags = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if start == end else 0
    if start < end:
        if kind == "recurrent":
            return b""
        llm._ctx.kv_cache_seq_rm(0, 0, start)
    blob = (ctypes.c_uint8 * api.llama_state_seq_get_size_ext(llm.ctx, 0, flags))()
    api.llama_state_seq_get_data_ext(llm.ctx, blob, len(blob), 0, flags)
    return bytes(blob)


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_a_store_of_format_1_opens(start, folder, kind):
    tokens = text(0, 300)
    with open(stock(kind).model_path, "rb") as file:  # noqa: PTH123
        model = h(json.dumps(FACTS).encode(), h(xxhash.xxh3_128_digest(file.read())))
    scope = h(model, b"acme")
    pages = [scope, h(scope, struct.pack(">256i", *tokens[:256]))]
    extents = [(0, 256), (256, 280), (280, 300), *[(300, 300)] * (kind == "recurrent")]

    folder.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite3")) as db, db:
        db.executescript(SCHEMA)
        for parent, (first, end) in enumerate(extents):
            page, ids = pages[first // 256], tokens[first // 256 * 256 : end]
            path = struct.pack(f">{len(ids)}i", *ids)
            address, blob = h(page, struct.pack(">Q", first), path), state(kind, tokens, first, end)
            content = b"LLPFX\0\0\1" + xxhash.xxh3_128_digest(address + blob) + blob
            (folder / address.hex()[:2]).mkdir(exist_ok=True)
            (folder / address.hex()[:2] / f"{address.hex()}.state").write_bytes(content)
            row = (
                parent + 1,
                parent,
                page,
                path,
                first,
                end,
                0,
                address,
                model,
                scope,
                len(content),
                1,
            )
            db.execute("INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        db.execute("INSERT INTO total SELECT sum(bytes) FROM objects")

    assert ask(start(kind).with_cache(namespace="acme"), [*tokens, 10]).report.disk_tokens == 300
