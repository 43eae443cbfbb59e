"""A rule's options: the typed fields of its class, each with a default and perhaps a range."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

Number = TypeVar("Number", int, float)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class RuleError(ValueError):
    """An unknown or ill-formed rule or option. The message gives the valid choices."""


def option(default: Number, low: float = -math.inf, high: float = math.inf) -> Number:
    """A numeric option that must lie from `low` to `high`."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high})


def check_declarations(rule: type) -> None:
    types = get_type_hints(rule)
    for field in dataclasses.fields(rule):
        kind = types[field.name]
        is_known = kind in _KINDS or get_origin(kind) is Literal
        if not is_known or field.default is dataclasses.MISSING:
            raise RuleError(
                f"{rule.__name__}.{field.name} needs a default and one of the types bool, int, "
                "float, str or Literal."
            )


def check_values(name: str, rule: type, values: Mapping[str, Any]) -> None:
    types, fields = get_type_hints(rule), {field.name: field for field in dataclasses.fields(rule)}
    for key, value in values.items():
        if key not in fields:
            valid = f"Its options are: {', '.join(fields)}" if fields else "It has none"
            raise RuleError(f"{name} has no option {key!r}. {valid}.")
        if wanted := _unmet(value, types[key], fields[key].metadata):
            raise RuleError(f"{name}'s {key} must be {wanted}, not {value!r}.")


def _unmet(value: Any, kind: Any, limits: Mapping[str, float]) -> str | None:
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        return None if value in choices else "one of " + ", ".join(map(str, choices))
    if kind in (bool, str):
        return None if type(value) is kind else _KINDS[kind]
    low, high = limits.get("low", -math.inf), limits.get("high", math.inf)
    # Beyond 2^63, torch raises an error in the middle of a step.
    if type(value) in (int, kind) and low <= value <= high and abs(value) < 2**63:
        return None
    if high < math.inf:
        return f"{_KINDS[kind]} from {low:g} to {high:g}"
    return _KINDS[kind] + (f" of {low:g} or more" if low > -math.inf else "")
