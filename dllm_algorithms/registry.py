"""Names to rules. A rule joins by the decorator, or by an entry point that leads to its class."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar, dataclass_transform

from dllm_algorithms.options import RuleError, check_declarations, check_values
from dllm_algorithms.rule import Rule

R = TypeVar("R", bound=Rule)
ENTRY_POINTS = "dllm_algorithms"

_rules: dict[str, type[Rule]] = {}


@dataclass_transform(frozen_default=True)
def register(name: str) -> Callable[[type[R]], type[R]]:
    """Names a subclass of `Rule`, and makes it a frozen dataclass of its options."""

    def add(rule: type[R]) -> type[R]:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise RuleError(f"A rule's name is lower-case letters, digits and _, not {name!r}.")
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
    """Every rule's name. No other package is imported for it."""
    return sorted({*_rules, *_installed()})


def create(name: str, options: Mapping[str, Any] | None = None) -> Rule:
    """The rule of that name, with checked options."""
    if name not in names():
        raise RuleError(f"There is no rule {name!r}. The rules are: {', '.join(names())}.")
    if entry := _installed().get(name):
        try:
            rule = entry.load()
        except Exception as error:
            raise RuleError(f"The rule {name} ({entry.value}) did not load: {error!r}") from error
        register(name)(rule)
    check_values(name, _rules[name], options or {})
    return _rules[name](**options or {})


@cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
