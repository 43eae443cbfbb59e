"""Typed access to config.json's keys, with errors that name the key."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from sglang_lilicorr.errors import LiLiCorrError


class Fields:
    """A key may stand in `dflash_config` or at the top level; the former wins. Null is absent."""

    def __init__(self, raw: Mapping[str, Any], source: str) -> None:
        self._source = source
        nested = raw.get("dflash_config") or {}
        if not isinstance(nested, Mapping):
            raise self.error(f"`dflash_config` must be an object, not {nested!r}.")
        self._values = {k: v for k, v in (*raw.items(), *nested.items()) if v is not None}

    def error(self, message: str) -> LiLiCorrError:
        return LiLiCorrError(f"{self._source}: {message}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def require(self, key: str) -> Any:
        if key not in self._values:
            raise self.error(
                f"the key `{key}` is missing. Add it with the value the drafter was trained with."
            )
        return self._values[key]

    def integer(self, key: str, minimum: int = 1, default: int | None = None) -> int:
        value = self.require(key) if default is None else self.get(key, default)
        if type(value) is not int or value < minimum:
            raise self.error(f"`{key}` must be an integer of at least {minimum}, not {value!r}.")
        return value

    def number(self, key: str) -> float:
        return self.positive(key, self.require(key))

    def positive(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"`{key}` must be a positive number, not {value!r}.")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(f"`{key}` must be true or false, not {value!r}.")
        return value

    def divisible(self, key: str, value: int, by_key: str, by: int) -> None:
        if value % by:
            raise self.error(f"`{key}` ({value}) must be a multiple of `{by_key}` ({by}).")
