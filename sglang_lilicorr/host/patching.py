"""This module declares and applies patches to SGLang. `patches` lists which process gets which.

SGLang's own hook registry only logs a hook that did not apply. Here that is an error.
"""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

Original = Callable[..., Any]
"""SGLang's own function, which a patch gets as its first argument."""
Hook = Callable[..., object]

_SOURCE = HookSource("lilicorr", "sglang-lilicorr")


@dataclass(frozen=True)
class Patch:
    """A patch is one change to SGLang, with its reason and the condition for removing it."""

    targets: tuple[str, ...]
    """The dotted names of the functions, constants or classes that it changes."""
    hook: Hook
    """For a function, this runs in its place. For a constant or a class, it maps old to new."""
    why: str
    remove_when: str


def patch(*targets: str, remove_when: str, root: str = "sglang.srt") -> Callable[[Hook], Patch]:
    """Declare the decorated function as a patch of `targets`, which are dotted names under `root`.

    The function's docstring says why the patch exists. Nothing changes until `install`.
    """
    names = tuple(f"{root}.{target}" for target in targets)
    return lambda hook: Patch(names, hook, inspect.getdoc(hook) or "", remove_when)


def patches_in(*modules: ModuleType) -> list[Patch]:
    """Return the modules' patches in order, except those with no target in this SGLang."""
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, Patch) and value.targets]


def install(patches: list[Patch], only_while: Callable[[], bool] | None = None) -> None:
    """Apply patches for good. While `only_while` returns false, they just call SGLang's code."""
    for declared in patches:
        hook = declared.hook if only_while is None else _conditional(declared.hook, only_while)
        for target in declared.targets:
            _apply(target, hook)


def _apply(target: str, hook: Hook) -> None:
    try:
        original = pkgutil.resolve_name(target)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(f"sglang-lilicorr could not patch {target}: {error}") from error
    if callable(original) and not inspect.isclass(original):
        # The public `apply_hooks` would skip a target that another plugin has hooked already.
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, _SOURCE)])
    else:  # A constant or a class is replaced only where it is named, not in its importers.
        owner, name = target.rsplit(".", 1)
        setattr(pkgutil.resolve_name(owner), name, hook(original))
    if pkgutil.resolve_name(target) == original:
        raise RuntimeError(f"sglang-lilicorr could not patch {target}: it is unchanged.")


def _conditional(hook: Hook, is_on: Callable[[], bool]) -> Hook:
    def conditional(original: Original, *args: object, **kwargs: object) -> object:
        return hook(original, *args, **kwargs) if is_on() else original(*args, **kwargs)

    return conditional
