"""The real scheduler, planner, tree and policy, on an engine with no model."""

from __future__ import annotations

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.cache.reporting import Prompt
from llamaprefix.core.branch import Handle
from llamaprefix.core.memory import Dense, Memory
from llamaprefix.core.state import Pool
from llamaprefix.core.tokens import Tokens
from llamaprefix.engine.costs import Costs
from llamaprefix.engine.null import NullEngine
from llamaprefix.insight.causes import Reader
from llamaprefix.scheduler.loop import EngineLoop
from llamaprefix.scheduler.upkeep import warm_up

TOKEN_BYTES = 2**20  # so large that bookkeeping counts for nothing beside it


def null_loop(
    memory: Memory,
    costs: Costs,
    longest: int,
    ram_bytes: int,
    reader: Reader,
    n_ctx: int = 0,
) -> EngineLoop:
    """`n_ctx` only spaces the checkpoints."""
    engine = NullEngine(costs, memory.window_size)
    pool = Pool(memory, longest, branches=1, idle_cells_cost=False)
    return EngineLoop(KVCacheManager(engine, pool, reader, n_ctx=n_ctx, ram_bytes=ram_bytes), 1)


class _Wordless:
    def text(self, tokens: Tokens) -> str:
        return ""

    def octets(self, tokens: Tokens) -> bytes:
        return b""

    def turns(self, tokens: Tokens) -> list[bytes]:
        return []

    def ends_a_turn(self, tokens: Tokens) -> bool:
        return False


class TokenCache:
    """Holds up to `capacity` tokens of a dense model, all in RAM between two prompts."""

    def __init__(self, capacity: int, longest: int) -> None:
        costs = Costs(TOKEN_BYTES, 0)
        self.loop = null_loop(Dense(), costs, longest, capacity * TOKEN_BYTES, _Wordless())

    def serve(self, prompt: Tokens) -> int:
        """Returns how many tokens were reused."""
        manager = self.loop.manager
        request = warm_up(Handle(), prompt, prompt=Prompt(is_warm_up=True, may_shift=False))
        self.loop.evaluate(request)
        manager.call(lambda: manager.swap_out(request.handle))
        assert request.findings is not None
        return request.findings.report.cached_tokens
