"""The oracle, a cold stock `Llama`, and instruments on the real engine calls."""

import contextlib
import functools
import importlib.util
import itertools
import os
import random
import threading
import time
import traceback
from unittest import mock

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_cpp as api
from llama_cpp.llama import Llama as Stock

from llamaprefix.dropin.context import CallSampler
from llamaprefix.engine import mirror
from llamaprefix.scheduler import drafts
from llamaprefix.scheduler.costs import BatchCosts
from llamaprefix.scheduler.runner import Runner
from llamaprefix.testing import KINDS, tiny_model

TOLERANCE = 0.01
QUIET = {"verbose": False, "n_threads": 1, "n_threads_batch": 1}
MODELS = (*KINDS, "qwen3", "lfm2", "qwen35")
CHECKPOINTED = ("swa", "recurrent", "hybrid", "lfm2", "qwen35")
EOS = 258
GREEDY = {"temperature": 0, "logit_bias": {EOS: -99}}
WAIT = 60
ENGINE_CALLS = (
    "llama_decode",
    "llama_get_logits_ith",
    "llama_memory_clear",
    "llama_memory_seq_add",
    "llama_memory_seq_cp",
    "llama_memory_seq_pos_max",
    "llama_memory_seq_pos_min",
    "llama_memory_seq_rm",
    "llama_state_seq_get_data",
    "llama_state_seq_get_data_ext",
    "llama_state_seq_get_size_ext",
    "llama_state_seq_set_data",
    "llama_state_seq_set_data_ext",
)
_REAL = {name: getattr(api, name) for name in ENGINE_CALLS}
_SHAPES_LOGITS = (
    "lora_path",
    "lora_scale",
    "rope_freq_base",
    "rope_freq_scale",
    "type_k",
    "type_v",
)

HAS_OLD_FLASH = llama_cpp.__version__ == "0.3.36"
IS_VULKAN = "vulkan" in os.environ.get("LLAMAPREFIX_BACKEND", "")
needs_free_idle_cells = pytest.mark.skipif(
    HAS_OLD_FLASH or IS_VULKAN, reason="its flash attention covers every cell of the pool"
)


def tolerance_for(llm):
    """On Vulkan, and with 0.3.36's flash attention, stock differs from itself by 0.04."""
    is_rough = IS_VULKAN or (HAS_OLD_FLASH and llm.__getstate__()["flash_attn"])
    return 0.07 if is_rough else TOLERANCE


def text(seed, length):
    """Printable tokens. Two seeds below 90 differ in their first token."""
    rng = random.Random(seed)
    return [33 + seed % 90, *(rng.randrange(33, 127) for _ in range(length - 1))]


def words(seed, length):
    return bytes(text(seed, length)).decode()


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def optional(module, load=True):
    """Skip the test without a module of the optional groups, unless they were asked for."""
    if not os.environ.get("LLAMAPREFIX_ALL") and not importlib.util.find_spec(module.split(".")[0]):
        pytest.skip("set LLAMAPREFIX_ALL=1 to install what this test needs")
    return importlib.import_module(module) if load else None


def until(condition, seconds=WAIT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.002)


@contextlib.contextmanager
def wrapped(name, wrapper):
    """Route a C function through `wrapper(real, *args)`."""
    real = getattr(api, name)
    setattr(api, name, functools.partial(wrapper, real))
    try:
        yield
    finally:
        setattr(api, name, real)


class Meter:
    """Counts the tokens decoded and the states copied, at the engine calls.

    `probes` are those of the tokens that checked the weights, after `llm.ctx` was taken, and
    `ahead` those of lookahead, which may begin as soon as a reply is out.
    """

    def __enter__(self):
        self.decoded = self.copies = self.probes = self.ahead = 0
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(wrapped("llama_decode", self._decode))
        for name in ENGINE_CALLS:
            if "_data" in name:
                self._stack.enter_context(wrapped(name, self._copy))
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _decode(self, real, ctx, batch):
        self.decoded += batch.n_tokens
        callers = {frame.f_code: frame for frame, _ in traceback.walk_stack(None)}
        self.probes += batch.n_tokens * any(code.co_name == "check_weights" for code in callers)
        if step := callers.get(Runner._decode.__code__):
            self.ahead += batch.n_tokens * step.f_locals["parts"][0].handle.is_lookahead
        return real(ctx, batch)

    def _copy(self, real, *args):
        self.copies += 1
        return real(*args)


@contextlib.contextmanager
def batches():
    """Yields the list of decodes, each as the tokens of every sequence in it."""
    seen = []

    def note(real, ctx, batch):
        tokens = {}
        for index in range(batch.n_tokens):
            tokens.setdefault(batch.seq_id[index][0], []).append(batch.token[index])
        seen.append(list(tokens.values()))
        return real(ctx, batch)

    with wrapped("llama_decode", note):
        yield seen


class Fault:
    """Raises `error` before or after the nth engine call, on whichever thread makes it.

    Leaving the block fails unless the fault fired, or the test said that it `may_miss`.
    """

    def __init__(
        self, nth, *, after=False, error=KeyboardInterrupt, calls=ENGINE_CALLS, may_miss=False
    ):
        self.fired_on = None  # the thread
        self._nth, self._after, self._error = nth, after, error
        self._calls, self._may_miss = calls, may_miss
        self._count = itertools.count()

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        for name in self._calls:
            self._stack.enter_context(wrapped(name, self._call))
        return self

    def __exit__(self, *exception):
        self._stack.close()
        assert self.fired_on or self._may_miss, "the fault never fired"

    def _call(self, real, *args):
        thread = threading.current_thread()
        # The disk writer works for no request, so nobody could be told of its fault.
        if thread.name == "llamaprefix-disk" or next(self._count) != self._nth:
            return real(*args)
        self.fired_on = thread
        if self._after:
            real(*args)
        raise self._error


def costing(monkeypatch, further_token):
    """Have drafts chosen as if each further token of a batch cost that share of a step.

    A tiny model's real steps are too quick for any guess to pay.
    """
    monkeypatch.setattr(BatchCosts, "__bool__", lambda costs: True)
    monkeypatch.setattr(BatchCosts, "note", lambda *_: None)
    monkeypatch.setattr(BatchCosts, "of", lambda _, n: n and 1 + further_token * (n - 1))
    monkeypatch.setattr(drafts, "GUESSING_SHARE", 10**6)


def mirror_short_chats(monkeypatch, after_tokens):
    """Have the mirror take sequences of any mix of lengths from 20 cells, with drafts."""
    costing(monkeypatch, further_token=0.02)
    for name, value in (("LEAST_CELLS", 20), ("LEAST_TOKENS", after_tokens), ("_LEAST_FILL", 0)):
        monkeypatch.setattr(mirror, name, value)


def looked_ahead(llm):
    """Wait until lookahead has nothing left to do."""
    until(lambda: llm._prefix_loaded.backend.model.lookahead.is_done)


@functools.cache
def _oracle(path, settings):
    return Stock(path, n_ctx=2048, logits_all=True, **QUIET, **dict(settings))


def cold(llm, tokens, batched=None):
    """The logits after each of `tokens`, from stock `Llama` with nothing in its memory.

    They are one batch, or else the first `batched` are, and the rest follow one by one.
    """
    state = llm.__getstate__()
    settings = {name: state[name] for name in ("flash_attn", *_SHAPES_LOGITS)}
    if state["prefix_cache"] and state["prefix_cache"].deterministic:
        settings["n_ubatch"] = 1
    stock = _oracle(llm.model_path, tuple(settings.items()))
    instruments = {name: getattr(api, name) for name in ENGINE_CALLS}
    vars(api).update(_REAL)
    try:
        stock.reset()
        stock._ctx.kv_cache_clear()
        stock.eval(list(tokens)[:batched])
        for token in list(tokens)[stock.n_tokens :]:
            stock.eval([token])
    finally:
        vars(api).update(instruments)
    return stock.scores[: len(tokens)].copy()


def assert_like_stock(llm, tokens, logits, in_one_batch, prompt_tokens, tolerance):
    """`logits` must be stock's after `tokens`: those `in_one_batch`, or those of its own reply.

    Both are right, and rarely F16 rounding parts them by more than the tolerance.
    """
    error = np.abs(logits - in_one_batch).max()
    if error > tolerance:
        as_a_reply = cold(llm, tokens, batched=min(prompt_tokens, len(tokens) - 1))[-1]
        error = min(error, np.abs(logits - as_a_reply).max())
    assert error <= tolerance, f"the logits differ from cold by {error}"


def stock(kind="dense", **settings):
    return Stock(str(tiny_model(kind)), **{"n_ctx": 1024, **QUIET, **settings})


class Recorder:
    """A logits processor that keeps what each token was sampled from, and forbids an early end."""

    def __init__(self):
        self.tokens, self.rows = [], {}

    def __call__(self, tokens, logits):
        self.tokens = tokens.tolist()
        self.rows[len(tokens) - 1] = logits.copy()
        logits[EOS] = -np.inf
        return logits

    @property
    def arguments(self):
        return {"logits_processor": llama_cpp.LogitsProcessorList([self])}

    def error(self, llm):
        expected = cold(llm, self.tokens)
        return max(np.abs(row - expected[index]).max() for index, row in self.rows.items())

    def assert_cold(self, llm, tolerance=None):
        tolerance = tolerance_for(llm) if tolerance is None else tolerance
        expected, prompt_tokens = cold(llm, self.tokens), min(self.rows) + 1
        for index, row in self.rows.items():
            tokens = self.tokens[: index + 1]
            assert_like_stock(llm, tokens, row, expected[index], prompt_tokens, tolerance)


@contextlib.contextmanager
def recording(recorder):
    """Show `recorder` the logits of the requests that this thread makes, with no hook in them."""
    make, thread = CallSampler.__init__, threading.current_thread()

    def watched(sampler, *arguments):
        make(sampler, *arguments)
        if threading.current_thread() is thread:
            pick = sampler.pick
            sampler.pick = lambda ids, row: (recorder(ids, row.copy()), pick(ids, row))[1]

    with mock.patch.object(CallSampler, "__init__", watched):
        yield


class Answer:
    """One request. `decoded` is how many of its prompt's tokens the engine decoded.

    It has no Python hook unless `arguments` do, so it takes the path that users get by default.
    """

    def __init__(self, llm, prompt, max_tokens=4, **arguments):
        reports = []
        self.recorder = Recorder()
        arguments = {"temperature": 0, "logit_bias": {EOS: -np.inf}, **arguments}
        watched = llm.with_cache(on_report=reports.append)
        is_chat = isinstance(prompt[0], dict)
        create = watched.create_chat_completion if is_chat else watched.create_completion
        with Meter() as meter, recording(self.recorder):
            self.reply = create(prompt, max_tokens=max_tokens, **arguments)
        (self.report,) = reports
        choice, usage = self.reply["choices"][0], self.reply["usage"]
        self.text = choice["message"]["content"] if is_chat else choice["text"]
        self.message = {"role": "assistant", "content": self.text}
        self.prompt_tokens = usage["prompt_tokens"]
        self.tokens = self.recorder.tokens[: self.prompt_tokens] + list(self.text.encode())
        drafts = usage.get("completion_tokens_details", {})
        generated = len(self.recorder.rows) - 1 + drafts.get("rejected_prediction_tokens", 0)
        self.decoded = meter.decoded - generated - meter.probes
        self.copies = meter.copies
        self.cached = usage["prompt_tokens_details"]["cached_tokens"]


def ask(llm, prompt, max_tokens=4, **arguments):
    """Make a request, and check it against cold and its report against the engine's count."""
    answer = Answer(llm, prompt, max_tokens, **arguments)
    answer.recorder.assert_cold(llm)
    assert not answer.report.approximate
    assert answer.cached == answer.report.cached_tokens == answer.prompt_tokens - answer.decoded
    llm.prefix_cache.check()
    return answer


class Chat:
    def __init__(self, llm, seed, rules=None):
        self.llm, self.seed = llm, seed
        self.messages = [system(rules)] if rules else []
        self.last = None

    def turn(self, length=20, request=ask, **arguments):
        """Ask a new question. `new` is what the prompt adds to the last prompt and its reply."""
        known = len(self.last.tokens) - 1 if self.last else 0  # the last token was never decoded
        self.messages.append(user(words(self.seed + 90 * len(self.messages), length)))
        self.last = request(self.llm, list(self.messages), **arguments)
        self.last.new = self.last.prompt_tokens - known
        self.messages.append(self.last.message)
        return self.last


def with_pre_tokenizer(model, name, folder):
    """A copy of one of our test models. The name must have six letters, as theirs has."""
    copy = folder / f"{name}.gguf"
    copy.write_bytes(model.read_bytes().replace(b"smollm", name.encode(), 1))
    return copy


def is_on_disk(folder, tokens, names="**/*"):
    """Whether any eight of the tokens in a row, at any fourth place, are in any file."""
    runs = [np.array(tokens[at : at + 8], ">i4").tobytes() for at in range(0, len(tokens) - 8, 4)]
    files = (path.read_bytes() for path in folder.glob(names) if path.is_file())
    return any(run in content for content in files for run in runs)


def is_in_memory(llm, tokens):
    """As `is_on_disk`, for the engine's cells, the tree and the text to draft from."""
    manager = llm._prefix_loaded.backend.manager

    def held():
        texts = [span.path_tokens() for span in manager.state.tree.spans() if not span.children]
        texts += map(manager.state.table.tokens, range(manager.state.pool.branches))
        texts += map(manager.history.of, manager.history.namespaces()) if manager.history else ()
        return b"".join(text.tobytes() for text in texts)

    runs = (np.array(tokens[at : at + 8], np.int32) for at in range(0, len(tokens) - 8, 4))
    return any(map(manager.call(held).__contains__, map(np.ndarray.tobytes, runs)))
