"""Our errors. Where stock `Llama` raises for the same fault, ours is also of stock's type."""


class LlamaPrefixError(Exception):
    """The base of every error that this package raises."""


class ConfigError(LlamaPrefixError, ValueError, TypeError):
    """A setting is unknown, malformed or in conflict with another."""


class PromptError(LlamaPrefixError, ValueError, RuntimeError):
    """A prompt can't be evaluated: it is too long, or holds something that is not a token."""


class EmptyPromptError(PromptError, AssertionError):
    """There is no token to continue from."""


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


class EngineError(LlamaPrefixError, RuntimeError):
    """llama.cpp refused or failed a call."""


class ConsistencyError(LlamaPrefixError, RuntimeError):
    """The cache's records disagree with each other or with the engine."""
