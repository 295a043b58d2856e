"""Our errors. Where stock `Llama` raises for the same fault, ours is also of stock's type."""

import jinja2

# What a chat template or handler raises for a chat that it can't take.
TEMPLATE_FAULTS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    jinja2.TemplateError,
)


class Cancelled(BaseException):
    """Ends a request that nobody waits for. No chat handler catches a BaseException."""


class LlamaPrefixError(Exception):
    """The base of every error that this package raises."""


class ConfigError(LlamaPrefixError, ValueError, TypeError):
    """A setting is unknown, malformed or in conflict with another."""


class PromptError(LlamaPrefixError, ValueError, RuntimeError):
    """A prompt can't be evaluated: it is too long, or holds something that is not a token."""


class EmptyPromptError(PromptError, AssertionError):
    """There is no token to continue from."""


class ContextOverflow(PromptError):
    """A prompt has more tokens than the context can take."""

    def __init__(self, tokens: int, n_ctx: int) -> None:
        super().__init__(tokens, n_ctx)
        self.tokens = tokens
        self.n_ctx = n_ctx

    def __str__(self) -> str:
        return f"Requested tokens ({self.tokens}) exceed context window of {self.n_ctx}"


class MissingImage(PromptError):
    """An image has left the cache, and the work that needs it didn't bring it."""


class ArgumentError(PromptError):
    """A chat asks for what can't be done, such as tools on a template that has none."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


class SamplingError(LlamaPrefixError, ValueError):
    """A grammar or a logit bias is invalid, or no token is left to choose."""


class StateError(LlamaPrefixError, ValueError, RuntimeError):
    """Saved state is damaged, or belongs to another model or other settings."""


class StoreError(LlamaPrefixError, OSError):
    """The cache's directory can't be used."""


class PinError(LlamaPrefixError, RuntimeError):
    """Pinned prefixes leave no room for another pin or for a request."""


class ClosedError(LlamaPrefixError, RuntimeError):
    """The model was used after `close()`."""

    def __init__(self, message: str = "the model has been closed") -> None:
        super().__init__(message)


class ReentrantCall(LlamaPrefixError, RuntimeError):
    """A signal handler or a finalizer used the model in the middle of its own thread's step."""

    def __init__(
        self,
        message: str = "a signal handler or a finalizer can't use the model while its own thread "
        "is using it; set a flag, or hand the work to another thread",
    ) -> None:
        super().__init__(message)


class EngineError(LlamaPrefixError, RuntimeError):
    """llama.cpp refused or failed a call."""


class ConsistencyError(LlamaPrefixError, RuntimeError):
    """The cache's records disagree with each other or with the engine."""
