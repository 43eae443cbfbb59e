"""Typed access to config.json's keys, with errors that name the key."""

from collections.abc import Iterator, Mapping
from typing import Any

from sglang_lilicorr.errors import LiLiCorrError

_NESTS = ("transformer_layer_config", "dflash_config", "dspark_config")
_LARGEST = 2**24


class Fields:
    """A drafter's section wins over the top level, and that over the backbone's. Null is absent."""

    def __init__(self, raw: Mapping[str, Any], source: str) -> None:
        self._source = source
        parts = {name: raw.get(name) or {} for name in _NESTS}
        for name, part in parts.items():
            if not isinstance(part, Mapping):
                raise self.error(f"`{name}` must be an object, not {part!r}.")
        backbone, *sections = parts.values()
        layers = (backbone, raw, *sections)
        self._values = {k: v for layer in layers for k, v in layer.items() if v is not None}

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

    def integer(self, key: str, minimum: int = 1, maximum: int = _LARGEST) -> int:
        value = self.require(key)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.error(
                f"`{key}` must be an integer from {minimum} to {maximum:,}, not {value!r}."
            )
        return value

    def number(self, key: str) -> float:
        return self.positive(key, self.require(key))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def positive(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < 1e30:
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
