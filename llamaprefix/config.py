"""The settings of a cache."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, Literal

from llamaprefix.errors import ConfigError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_AS_TUNE: Any = None  # the default of a flag that `tune` turns on
_MOST = {"pool_tokens": 2**30, "parallel": 63}


def parse_size(name: str, size: object) -> int:
    """The bytes in the setting `name`. "1GiB" counts in 1024s and "1GB" in 1000s."""
    if type(size) is int and size >= 0:
        return size
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    raise ConfigError(f"{name} must be a number of bytes or a size such as '2GiB', not {size!r}")


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """What `Llama(prefix_cache=...)` takes. docs/api.md describes each field."""

    pool_tokens: int | None = None
    ram: int | str = "2GiB"
    directory: str | os.PathLike[str] | None = None
    disk: int | str = "20GiB"
    parallel: int | None = None
    shift: bool | Literal["across_chats"] = False
    overflow: Literal["error", "trim"] = "error"
    deterministic: bool = False
    draft: bool = _AS_TUNE
    lookahead: bool = _AS_TUNE
    ttl: float | None = None
    tune: bool = False

    def __post_init__(self) -> None:
        for name in ("draft", "lookahead"):
            if getattr(self, name) is _AS_TUNE:
                object.__setattr__(self, name, self.tune)
        parse_size("ram", self.ram)
        parse_size("disk", self.disk)
        path = (
            os.fspath(self.directory) if isinstance(self.directory, os.PathLike) else self.directory
        )
        if path is not None and not (isinstance(path, str) and path and "\0" not in path):
            raise ConfigError(f"directory must be a path or None, not {self.directory!r}")
        for name, most in _MOST.items():
            count = getattr(self, name)
            if count is not None and not (type(count) is int and 0 < count <= most):
                raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {count!r}")
        for name in ("tune", "deterministic", "draft", "lookahead"):
            require_flag(name, getattr(self, name))
        if not (isinstance(self.shift, bool) or self.shift == "across_chats"):
            raise ConfigError(f"shift must be True, False or 'across_chats', not {self.shift!r}")
        if self.ttl is not None and not (type(self.ttl) in (int, float) and 0 < self.ttl < 2**32):
            raise ConfigError(f"ttl must be a number of seconds above 0, or None, not {self.ttl!r}")
        if self.overflow not in ("error", "trim"):
            raise ConfigError(f"overflow must be 'error' or 'trim', not {self.overflow!r}")
        if self.deterministic and self.parallel not in (None, 1):
            raise ConfigError(
                f"deterministic=True rules out parallel={self.parallel}: logits would depend on "
                "what else is in the batch"
            )
        if self.deterministic and self.shift:
            raise ConfigError(
                f"deterministic=True rules out shift={self.shift!r}: moved state is approximate, "
                "so a hit would differ from a miss"
            )


ConfigLike = CacheConfig | Mapping[str, Any] | bool | None


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")


def as_config(value: ConfigLike) -> CacheConfig | None:
    """The config that a `prefix_cache=` argument stands for; None turns the cache off."""
    if value is False:
        return None
    if value is None or value is True:
        return CacheConfig()
    if isinstance(value, CacheConfig):
        return value
    if not isinstance(value, Mapping):
        raise ConfigError(f"prefix_cache must be a CacheConfig, a dict or False, not {value!r}")
    known = [field.name for field in fields(CacheConfig)]
    for name in value:
        if name not in known:
            raise ConfigError(f"prefix_cache has no field {name!r}; it has {', '.join(known)}")
    return CacheConfig(**value)
