"""The real scheduler, planner, tree and policy, on an engine with no model."""

from __future__ import annotations

from llamaprefix.core.branch import Cursor
from llamaprefix.core.holdings import Pool
from llamaprefix.core.memory import Dense, Memory, SlidingWindow
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.costs import Costs
from llamaprefix.engine.paper import PaperEngine
from llamaprefix.insight.causes import Reader
from llamaprefix.runtime.guard import Guard
from llamaprefix.runtime.job import Job
from llamaprefix.runtime.scheduler import Scheduler

TOKEN_BYTES = 2**20  # so large that bookkeeping counts for nothing beside it


def paper_scheduler(
    memory: Memory,
    costs: Costs,
    longest: int,
    ram_bytes: int,
    reader: Reader,
    n_ctx: int = 0,
) -> Scheduler:
    """`n_ctx` only spaces the checkpoints."""
    engine = PaperEngine(costs, memory.window if isinstance(memory, SlidingWindow) else 0)
    pool = Pool(memory, longest, branches=1, idle_cells_cost=False, can_shift=False)
    return Scheduler(Guard(engine, pool, ram_bytes, None, shift=False), n_ctx, 1, reader)


class _Wordless:
    def text(self, tokens: Tokens) -> str:
        return ""

    def octets(self, tokens: Tokens) -> bytes:
        return b""

    def ends_a_turn(self, tokens: Tokens) -> bool:
        return False


class TokenCache:
    """Holds up to `capacity` tokens of a dense model, all in RAM between two prompts."""

    def __init__(self, capacity: int, longest: int) -> None:
        costs = Costs(TOKEN_BYTES, 0)
        self.scheduler = paper_scheduler(
            Dense(), costs, longest, capacity * TOKEN_BYTES, _Wordless()
        )

    def serve(self, prompt: Tokens) -> int:
        """Returns how many tokens were reused."""
        scheduler, cursor = self.scheduler, Cursor()
        job = Job(tokens=prompt, limit=len(prompt), is_prompt=True, is_request=False)
        scheduler.evaluate(cursor, job)
        scheduler.guard.run(lambda executor: scheduler.admitter.park(executor, cursor))
        assert job.report is not None
        return job.report.cached_tokens
