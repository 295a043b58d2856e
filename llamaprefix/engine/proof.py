"""Proving at load, on a few tokens, that the calls the cache is built on do what we assume."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from llama_cpp import llama_cpp as api

from llamaprefix.core.span import Blob
from llamaprefix.core.state import Pool
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine import openmp
from llamaprefix.engine.batch import Run
from llamaprefix.engine.context import LlamaEngine
from llamaprefix.engine.kinds import hyperparameter
from llamaprefix.engine.mirror import MirroredEngine
from llamaprefix.engine.protocol import Engine, Logits
from llamaprefix.engine.rotation import Pairing, Rotation, Sample, pairings_for
from llamaprefix.engine.signature import Signature
from llamaprefix.errors import EngineError, StateError
from llamaprefix.faults import log_fault

_PREFIX = 3  # tokens
_SHARE = 0.25  # of what the prefix does to the logits; real models round far more than tiny ones
_NOISE = 1e-3
_LADDER = (1, 16, 256, 4096)  # at each, the angle that the last gave is off by far less than a turn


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


def proven_rotation(engine: LlamaEngine, pool: Pool, model: api.llama_model_p) -> Rotation | str:
    """How to move this model's state, or else why that can't be done. The engine is left empty."""
    if not pool.memory.has_cells:
        return "its state is not kept by token"
    far = min(engine.n_cells, api.llama_model_n_ctx_train(model)) - _PREFIX - 1
    prefix, _ = _trial(engine)
    lone = [prefix._replace(tokens=prefix.tokens[[n]]) for n in (0, -1)]
    decoded = engine.decoded
    try:
        samples = {
            at: [_sample(engine, pool, run._replace(position=at)) for run in lone]
            for at in (0, *(at for at in _LADDER if at < far), far)
        }
        rotation = Rotation.measured(samples, _pairings(model))
        _prove_move(engine, pool, rotation, by=far // 2 + 1)
    except (EngineError, StateError) as error:
        engine.clear()
        return str(error)
    except Exception:
        log_fault("shift")
        engine.clear()
        return "measuring how its state moves failed, and the log has the error"
    finally:
        engine.decoded = decoded
        openmp.release_pool()
    return rotation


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


def _pairings(model: api.llama_model_p) -> list[Pairing]:
    def stated(name: str) -> set[int]:
        values = (hyperparameter(model, name + ending) for ending in ("", "_swa"))
        return {int(value) for value in values if value.isdigit()}

    usual = api.llama_model_n_embd(model) // max(1, api.llama_model_n_head(model))
    return pairings_for({usual, *stated("attention.key_length")}, stated("rope.dimension_count"))


def _sample(engine: Engine, pool: Pool, run: Run) -> Sample:
    engine.decode([run._replace(stays_in_pool=True)])
    block = engine.save_block(0, run.position, run.position + len(run.tokens), lambda size: True)
    checkpoint = engine.save_checkpoint(0, lambda size: pool.memory.needs_checkpoints)
    engine.remove(0)
    assert block is not None
    return Sample(block, checkpoint)


def _prove_move(engine: Engine, pool: Pool, rotation: Rotation, by: int) -> None:
    """Moved state must be what decoding in place gives: a lone token's, and then a prefix's."""
    prefix, token = _trial(engine)

    def moved(run: Run) -> Sample:
        block, checkpoint = _sample(engine, pool, run)
        block = rotation.move_block(block, range(len(run.tokens)), by)
        if checkpoint is not None:
            checkpoint = rotation.move_checkpoint(checkpoint, by, pool.memory.window_size)
        return Sample(block, checkpoint)

    lone = prefix._replace(tokens=token)
    if not moved(lone).is_like(_sample(engine, pool, lone._replace(position=by))):
        raise StateError("its state depends on the position by more than a turn of the keys")

    end = by + len(prefix.tokens)
    block, checkpoint = moved(prefix)
    engine.restore_block(0, block, end)
    if checkpoint is not None:
        engine.load_checkpoint(0, checkpoint)
    after_move = _last_token(engine, token, 0, end)
    engine.decode([prefix._replace(position=by, stays_in_pool=True)])
    plain = _last_token(engine, token, 0, end)
    tolerance = max(_NOISE, _SHARE * np.abs(plain - _last_token(engine, token, 0, end)).max())
    if not np.abs(after_move - plain).max() <= tolerance:
        raise StateError("moved state gives other logits than a plain decode")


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
