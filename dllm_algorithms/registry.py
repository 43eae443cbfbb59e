"""Maps names to rules.

A rule gets its name from the decorator `register`, or from an entry point of the group
`dllm_algorithms` that leads to its class.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar, dataclass_transform

from dllm_algorithms.options import RuleError, check_declarations, check_values
from dllm_algorithms.rule import Rule

R = TypeVar("R", bound=Rule)
ENTRY_POINTS = "dllm_algorithms"

_rules: dict[str, type[Rule]] = {}


@dataclass_transform(frozen_default=True)
def register(name: str) -> Callable[[type[R]], type[R]]:
    """Give a subclass of `Rule` a name, and make it a frozen dataclass of its options."""

    def add(rule: type[R]) -> type[R]:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise RuleError(
                f"A rule's name is lower-case letters, digits and _, and starts with a letter. "
                f"Rename {name!r}."
            )
        if not (isinstance(rule, type) and issubclass(rule, Rule)) or rule.choose is Rule.choose:
            raise RuleError(f"{name} must be a subclass of dllm_algorithms.Rule with `choose`.")
        if _rules.get(name, rule) is not rule:
            raise RuleError(f"{_rules[name].__module__} has a rule {name} already. Rename yours.")
        if "__dataclass_fields__" not in vars(rule):
            rule = dataclass(frozen=True)(rule)
        check_declarations(rule)
        _rules[name] = rule
        return rule

    return add


def names() -> list[str]:
    """List the names of all rules, without importing the packages that provide them."""
    return sorted({*_rules, *_entry_points()})


def create(name: str, options: Mapping[str, object] | None = None) -> Rule:
    """Return the rule of that name with these options, or raise `RuleError` if either is wrong."""
    if name not in names():
        raise RuleError(f"There is no rule {name!r}. The rules are: {', '.join(names())}.")
    if entry := _entry_points().get(name):
        try:
            rule = entry.load()
        except Exception as error:
            raise RuleError(f"The rule {name} ({entry.value}) did not load: {error!r}") from error
        register(name)(rule)
    check_values(name, _rules[name], options or {})
    return _rules[name](**options or {})


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
