"""Typed access to config.json's keys, with errors that name the key."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from sglang_lilicorr.errors import LiLiCorrError

_NESTS = ("transformer_layer_config", "dflash_config", "dspark_config")
_LARGEST = 2**24


class Fields:
    """A drafter's section wins over the top level, and that over the backbone's. Null is absent."""

    def __init__(self, raw: Mapping[str, Any], source: str) -> None:
        self._source = source
        backbone, *sections = (self._as(dict, "an object", n, raw.get(n) or {}) for n in _NESTS)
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
        kind = Annotated[int, Meta(ge=minimum, le=maximum)]
        return self._as(kind, f"an integer from {minimum} to {maximum:,}", key, self.require(key))

    def number(self, key: str) -> float:
        return self.positive(key, self.require(key))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def positive(self, key: str, value: Any) -> float:
        return self._as(Annotated[float, Meta(gt=0, lt=1e30)], "a positive number", key, value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._as(bool, "true or false", key, self.get(key, default))

    def divisible(self, key: str, value: int, by_key: str, by: int) -> None:
        if value % by:
            raise self.error(f"`{key}` ({value}) must be a multiple of `{by_key}` ({by}).")

    def _as(self, kind: object, described: str, key: str, value: object) -> Any:
        try:
            return convert(value, kind)
        except ValidationError:
            raise self.error(f"`{key}` must be {described}, not {value!r}.") from None
