"""Declares and checks a rule's options, which are the typed fields of its class."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, TypeVar, get_args, get_origin, get_type_hints

Number = TypeVar("Number", int, float)
_TYPE_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
}


class RuleError(ValueError):
    """Reports an unknown or ill-formed rule or option. The message gives the valid choices."""


def option(default: Number, low: float = -math.inf, high: float = math.inf) -> Number:
    """Declare a numeric option whose value must lie from `low` to `high`, both included."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high})


def check_declarations(rule: type) -> None:
    """Raise `RuleError` unless each option has a default, and a type that can be checked."""
    types = get_type_hints(rule)
    for field in dataclasses.fields(rule):
        kind = types[field.name]
        is_known = kind in _TYPE_NAMES or get_origin(kind) is Literal
        if not is_known or field.default is dataclasses.MISSING:
            raise RuleError(
                f"{rule.__name__}.{field.name} needs a default and one of the types bool, int, "
                "float, str or Literal."
            )


def check_values(name: str, rule: type, values: Mapping[str, object]) -> None:
    """Raise `RuleError` unless each of `values` is a valid value of one of the rule's options."""
    types = get_type_hints(rule)
    fields = {field.name: field for field in dataclasses.fields(rule)}
    for key, value in values.items():
        if key not in fields:
            valid = f"Its options are: {', '.join(fields)}" if fields else "It has no options"
            raise RuleError(f"{name} has no option {key!r}. {valid}.")
        if requirement := _unmet_requirement(value, types[key], fields[key].metadata):
            raise RuleError(f"{name}'s {key} must be {requirement}, not {value!r}.")


def _unmet_requirement(value: object, kind: object, limits: Mapping[str, float]) -> str | None:
    """Return None if the value is valid, and otherwise words for what it should be."""
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        return None if value in choices else "one of " + ", ".join(map(str, choices))
    if kind in (bool, str):
        return None if type(value) is kind else _TYPE_NAMES[kind]
    low = limits.get("low", -math.inf)
    high = limits.get("high", math.inf)
    # The exact type is compared, because a bool would otherwise pass as an int.
    if isinstance(value, int | float) and type(value) in (int, kind):
        # Beyond 2^63, torch would raise an error in the middle of a step.
        fits_torch = abs(value) < 2**63
        if low <= value <= high and fits_torch:
            return None
    if high < math.inf:
        return f"{_TYPE_NAMES[kind]} from {low:g} to {high:g}"
    return _TYPE_NAMES[kind] + (f" of {low:g} or more" if low > -math.inf else "")
