"""Drives a server on a dense and one on a hybrid model, side by side. See docs/testing.md."""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

from tests.soak.run import KINDS, drifting, early_and_late, soak


def show(kind, figures):
    print(kind, {name: round(value, 3) for name, value in figures.items()}, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="over both servers")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    each, failures = given.operations // len(KINDS), []
    with ProcessPoolExecutor(len(KINDS)) as pool:
        runs = {pool.submit(soak, k, each, given.seed, partial(show, k)): k for k in KINDS}
        for run in as_completed(runs):
            kind = runs[run]
            if run.exception():
                traceback.print_exception(run.exception())
                failures.append(f"{kind}: it failed")
                continue
            totals, windows = run.result()
            print(
                f"\n{kind}", *(f"{name}: {n:,}" for name, n in sorted(totals.items())), sep="\n  "
            )
            for name, (early, late) in early_and_late(windows).items():
                print(f"  {name}: {early:.3f} early, {late:.3f} late")
            failures += (f"{kind}: {name} did not stay level" for name in drifting(windows))
    sys.exit("\n".join(failures) or None)
