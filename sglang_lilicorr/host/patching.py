"""The one way to change SGLang. Its own hook registry only logs a hook that did not apply."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

Original = Callable[..., Any]
"""SGLang's own function, which a patch gets as its first argument."""

_SOURCE = HookSource("lilicorr", "sglang-lilicorr")


@dataclass(frozen=True)
class Patch:
    targets: tuple[str, ...]
    """Dotted names."""
    hook: Callable[..., object]
    """It runs in a function's place. For a constant or a class, it turns the old into the new."""
    why: str
    remove_when: str


def patch(
    *targets: str, remove_when: str, root: str = "sglang.srt"
) -> Callable[[Callable[..., object]], Patch]:
    """Declare a patch. Its docstring says why it exists. Nothing changes until `install`."""
    names = tuple(f"{root}.{target}" for target in targets)
    return lambda hook: Patch(names, hook, inspect.getdoc(hook) or "", remove_when)


def patches_in(*modules: ModuleType) -> list[Patch]:
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, Patch) and value.targets]


def install(patches: list[Patch], only_while: Callable[[], bool] | None = None) -> None:
    """In a process that may go on to serve without us, `only_while` keeps the patches inert."""
    for one in patches:
        for target in one.targets:
            _apply(target, one.hook if only_while is None else _gated(one.hook, only_while))


def _apply(target: str, hook: Callable[..., object]) -> None:
    try:
        original = pkgutil.resolve_name(target)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(f"sglang-lilicorr could not patch {target}: {error}") from error
    if callable(original) and not inspect.isclass(original):
        # `apply_hooks` would skip a target that another plugin has hooked already.
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, _SOURCE)])
    else:
        owner, name = target.rsplit(".", 1)
        setattr(pkgutil.resolve_name(owner), name, hook(original))
    if pkgutil.resolve_name(target) == original:
        raise RuntimeError(f"sglang-lilicorr could not patch {target}: it is unchanged.")


def _gated(hook: Callable[..., object], is_on: Callable[[], bool]) -> Callable[..., object]:
    def gated(original: Original, *args: object, **kwargs: object) -> object:
        return hook(original, *args, **kwargs) if is_on() else original(*args, **kwargs)

    return gated
