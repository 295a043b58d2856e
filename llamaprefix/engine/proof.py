"""Proving at load, on a few tokens, that the calls the cache is built on do what we assume."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from llamaprefix.core.span import Blob
from llamaprefix.core.state import Pool
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine import openmp
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import LlamaEngine
from llamaprefix.engine.mirror import MirroredEngine
from llamaprefix.engine.protocol import Engine, Logits
from llamaprefix.engine.signature import Signature
from llamaprefix.errors import EngineError, StateError

_PREFIX = 3  # tokens
_SHARE = 0.25  # of what the prefix does to the logits; real models round far more than tiny ones
_NOISE = 1e-3


def disproof(engine: LlamaEngine, pool: Pool) -> str | None:
    """What goes wrong with a restore or a fork, if anything does. The engine is left empty."""
    try:
        plain, without_prefix, others = _ways_to_one_token(engine, pool)
    except (EngineError, StateError) as error:
        engine.clear()
        return str(error)
    finally:
        engine.decoded = 0
        openmp.release_pool()
    tolerance = max(_NOISE, _SHARE * np.abs(plain - without_prefix).max())
    wrong = (way for way, logits in others.items() if not np.abs(logits - plain).max() <= tolerance)
    return next((f"{way} gives other logits than a plain decode" for way in wrong), None)


def take_signature(engine: Engine, pool: Pool) -> Signature:
    """Of the weights that are in effect now. The engine must be empty, and is left so."""
    decoded = engine.decoded
    signature, _, _ = _decode_prefix(engine, pool)
    engine.remove(0)
    engine.decoded = decoded
    return signature


def _trial(engine: Engine) -> tuple[Run, Tokens]:
    """A prefix, and one token to follow it."""
    tokens = np.random.default_rng(0).integers(engine.n_vocab, size=_PREFIX + 1, dtype=np.int32)
    return Run(0, 0, tokens[: min(_PREFIX, engine.n_batch)], 0), tokens[-1:]


def _decode_prefix(engine: Engine, pool: Pool) -> tuple[Signature, Blob | None, Blob | None]:
    """Leave the prefix in sequence 0. Also returns its block and its checkpoint."""
    prefix, token = _trial(engine)
    alone = _last_token(engine, token, 0, 0)
    engine.decode([prefix])
    block = engine.save_block(0, 0, len(prefix.tokens), lambda size: True)
    checkpoint = engine.save_checkpoint(0, lambda size: pool.memory.needs_checkpoints)
    return Signature.of(token.item(), alone, block, checkpoint), block, checkpoint


def _ways_to_one_token(engine: LlamaEngine, pool: Pool) -> tuple[Logits, Logits, dict[str, Logits]]:
    prefix, token = _trial(engine)
    length, last_token = len(prefix.tokens), partial(_last_token, engine, token)
    engine.signature, block, checkpoint = _decode_prefix(engine, pool)
    others = {}
    if pool.branches > 1:
        engine.fork(0, 1, length)
        others["a fork"] = last_token(1, length)
    plain = last_token(0, length)
    assert block is not None
    engine.restore_block(0, block, length)
    if checkpoint is not None:
        engine.load_checkpoint(0, checkpoint)
    others["a restore"] = last_token(0, length)
    if isinstance(engine, MirroredEngine):
        engine.decode([prefix])
        others["a copy to the mirror"] = last_token(0, length, engine.decode_in_mirror)
        engine.decode_in_mirror([prefix])
        others["a copy from the mirror"] = last_token(0, length)
    return plain, engine.signature.logits, others


def _last_token(
    engine: Engine,
    token: Tokens,
    seq: int,
    position: int,
    decode: Callable[[list[Run]], list[Logits]] | None = None,
) -> Logits:
    run = Run(seq, position, token, 1, stays_in_pool=True)
    logits: Logits = (decode or engine.decode)([run])[0][0].copy()
    engine.remove(seq)
    return np.nan_to_num(logits, nan=np.nan, neginf=0)  # some models rule tokens out
