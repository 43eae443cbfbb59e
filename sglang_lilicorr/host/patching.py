"""Hooks that fail loudly. SGLang's own registry only logs a hook that did not apply."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

Hooks = Mapping[str, Callable[..., Any]]
"""Dotted target -> a function that takes the original, then the original's arguments."""

_SOURCE = HookSource("lilicorr", "sglang-lilicorr")


def instead(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that never calls the original."""
    return lambda _original, *args, **kwargs: replacement(*args, **kwargs)


def install(hooks: Hooks) -> None:
    for target, hook in hooks.items():
        original = pkgutil.resolve_name(target)
        # `apply_hooks` would skip a target that another plugin has hooked already.
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, _SOURCE)])
        if pkgutil.resolve_name(target) is original:
            raise RuntimeError(f"sglang-lilicorr could not hook {target}.")
