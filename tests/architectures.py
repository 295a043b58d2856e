"""The cache against cold, on a model of every architecture. `scripts/architectures` runs it."""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from llama_cpp import llama_cpp as api

from llamaprefix import Llama
from tests.support import QUIET, Meter, Stock

PAGE = Path(__file__).parents[1] / "models.md"
BEGIN, END = "<!-- scripts/architectures writes these tables -->\n", "<!-- up to here -->\n"
STOCK_FAILS = "Stock itself fails or aborts"
IGNORES = "The random model ignores its context, so nothing is shown"
UNSTEADY = "Stock's own logits depend on how the prompt is batched"
WRONG = "Differs from cold"
ABORTS = "A shift fails or aborts"


class Oracle:
    def __init__(self, path, flash):
        self.llm = Stock(path, n_ctx=256, flash_attn=flash, **QUIET)

    def logits(self, *parts):
        self.llm.reset()
        self.llm._ctx.kv_cache_clear()
        for part in parts:
            self.llm.eval(part)
        row = api.llama_get_logits_ith(self.llm.ctx, -1)
        return np.nan_to_num(
            np.ctypeslib.as_array(row, (self.llm.n_vocab(),)), nan=np.nan, neginf=0
        )


def distance(one, other):
    return float(np.abs(one - other).max())


def request(llm, prompt):
    """The prompt, and the logits after it."""
    rows = []
    processor = [
        lambda _, logits: rows.append(np.nan_to_num(logits, nan=np.nan, neginf=0)) or logits
    ]
    llm.create_completion(prompt, max_tokens=1, temperature=0, logits_processor=processor)
    return prompt, rows[0]


def sweep(path, flash, say):
    """Says each verdict that would stand if the process aborted next."""
    say(STOCK_FAILS)
    rng = np.random.default_rng(0)
    oracle = Oracle(path, flash)

    def text(length):
        return rng.integers(3, 100, length).tolist()

    opening, ann, bob = text(140), text(20), text(20)
    cold = oracle.logits(opening + ann)
    noise = distance(cold, oracle.logits(opening, ann[:-1], ann[-1:]))
    effect = distance(cold, oracle.logits(text(159) + ann[-1:]))
    if not np.isfinite(noise + effect):
        return
    doubt = IGNORES if effect < 1e-5 else UNSTEADY if noise > effect / 8 else None
    say(WRONG)

    with tempfile.TemporaryDirectory() as directory:
        settings = {"n_ctx": 256, "flash_attn": flash, "prefix_cache": {"directory": directory}}
        with closing(Llama(path, **settings, **QUIET)) as llm:
            if llm.prefix_cache is None:
                say("Not cached: no prefix has a state of its own")
                return
            kind = llm._prefix_loaded.backend.memory.name
            forks = [opening + ann, opening + bob, text(200)]  # the last swaps the others out
            seen = [request(llm, prompt) for prompt in forks]
            with Meter() as swapped:
                seen.append(request(llm, opening + ann + text(10)))
            seen.append(request(llm, opening + ann[:10] + text(10)))
            with ThreadPoolExecutor(3) as pool:
                seen += pool.map(request, [llm] * 3, [opening + text(n) for n in (5, 6, 7)])
            llm.prefix_cache.check()
        with closing(Llama(path, **settings, **QUIET)) as llm, Meter() as restarted:
            seen.append(request(llm, opening + bob + text(10)))
    error = max(distance(row, oracle.logits(prompt)) for prompt, row in seen)
    if (swapped.decoded, restarted.decoded) == (10, 10) and (doubt or error <= effect / 4):
        say(doubt or f"Equal to cold: {kind}")


def shifts(path, flash, say):
    """Whether a chat with two edits is moved, and then is nearer to cold than another text is."""
    say(ABORTS)
    rng = np.random.default_rng(0)
    opening, edit, rest, other = (rng.integers(3, 100, n).tolist() for n in (8, 5, 200, 200))
    prompt, reports = opening + edit + rest[:40] + rest[41:] + edit, []
    settings = {"n_ctx": 256, "flash_attn": flash, "prefix_cache": {"shift": True}}
    with closing(Llama(path, **settings, **QUIET)) as llm:
        if not isinstance(rotation := llm._prefix_loaded.backend.manager.splicer.rotation, str):
            rotation.token_seconds = 0  # so that no verdict depends on timing
        request(llm, opening + rest)
        _, row = request(llm.with_cache(on_report=reports.append), prompt)
        llm.prefix_cache.check()
    if not reports[0].shift_tokens:
        say(f"Decodes instead: {reports[0].cannot_shift or 'its window is longer than this test'}")
        return
    oracle = Oracle(path, flash)
    cold = oracle.logits(prompt)
    effect = distance(cold, oracle.logits(opening + other + edit))
    say("Shifts" if distance(row, cold) <= effect / 2 else WRONG)


def verdict(check, path, flash):
    """In a process of its own, since llama.cpp may abort."""

    def child():
        logging.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        check(str(path), flash, verdicts.put)

    verdicts = multiprocessing.SimpleQueue()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process, verdicts


def results(check, paths):
    """The names of the architectures, by their worst verdict."""
    found, names = defaultdict(set), defaultdict(list)
    for path in paths:
        for process, verdicts in [verdict(check, path, flash) for flash in (False, True)]:
            process.join()
            while not verdicts.empty():
                last = verdicts.get()
            found[name_of(path)].add(last)
    for name, verdicts in sorted(found.items()):
        names[min(verdicts, key=lambda each: (each != WRONG, each))].append(name)
    return names


def name_of(path):
    return path.stem.rpartition("-")[0]


def as_table(title, names):
    rows = [f"| {each} | {len(n)} | {', '.join(n)} |\n" for each, n in sorted(names.items())]
    return f"| {title} | Count | Architectures |\n|---|---|---|\n" + "".join(rows)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    os.environ["GGML_NO_BACKTRACE"] = "1"
    paths = sorted(arguments.folder.glob("*.gguf"))
    exact = results(sweep, paths)
    sound = {name for each, names in exact.items() if each.startswith("Equal") for name in names}
    moved = results(shifts, [path for path in paths if name_of(path) in sound])
    table = as_table("Result", exact) + "\n" + as_table("After an edit", moved)
    print(table)
    before, _, rest = PAGE.read_text().partition(BEGIN)
    stated, _, after = rest.partition(END)
    if arguments.write:
        PAGE.write_text(before + BEGIN + table + END + after)
    if {WRONG, ABORTS} & {*exact, *moved} or not (arguments.write or stated == table):
        sys.exit("Some differ from cold, or from what models.md says.")


if __name__ == "__main__":
    main()
