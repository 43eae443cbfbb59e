"""This module finds the members of our subclasses that SGLang calls, for `signatures` to pin.

If SGLang renames a method that we override, nothing raises an error: ours just never runs again.
"""

import ast
import inspect
from collections.abc import Iterator

from sglang_lilicorr.host.contract import modules


def overridden() -> Iterator[str]:
    """Yield the dotted name in SGLang of each member that one of our classes overrides."""
    for subclass in _subclasses():
        for name in _members(subclass):
            if base := _base_with(subclass, name):
                yield f"{base.__module__}.{base.__qualname__}.{name}"


def undeclared() -> set[str]:
    """Return the members that override nothing, and that our own code never uses.

    They are there for SGLang, which calls some methods that no base class declares.
    """
    used_by_us = {node.attr for node in modules.attribute_nodes() if not _is_on_super(node)}
    return {
        name
        for subclass in _subclasses()
        for name in _members(subclass)
        if name not in used_by_us and not _base_with(subclass, name)
    }


def _subclasses() -> Iterator[type]:
    """Yield our module-level classes that derive from one of SGLang's."""
    for module in modules.loaded():
        for value in vars(module).values():
            is_our_class = inspect.isclass(value) and value.__module__ == module.__name__
            if is_our_class and _sglang_bases(value):
                yield value


def _sglang_bases(subclass: type) -> list[type]:
    return [base for base in subclass.__mro__ if base.__module__.startswith("sglang.")]


def _base_with(subclass: type, name: str) -> type | None:
    """The nearest base is named, even if it inherits the member, so that SGLang may move it up."""
    return next((base for base in _sglang_bases(subclass) if hasattr(base, name)), None)


def _members(subclass: type) -> list[str]:
    """Python and `abc` add members of their own to a class, which are left out."""
    return [
        name
        for name in vars(subclass)
        if name == "__init__" or not name.startswith(("__", "_abc_"))
    ]


def _is_on_super(node: ast.Attribute) -> bool:
    return ast.unparse(node.value) == "super()"
