"""SGLang's entry points. Both run in every SGLang process, so they import lazily."""


def register() -> None:
    from sglang_lilicorr.runtime import compat

    if not compat.is_supported():
        compat.refuse_when_selected()
        return
    from sglang_lilicorr.runtime import algorithm, selected
    from sglang_lilicorr.runtime.cpu import activation
    from sglang_lilicorr.runtime.dllm import selection

    algorithm.register()
    selection.register()
    selected.register()
    activation.register()


def activate_cpu_platform() -> str | None:
    from sglang_lilicorr.runtime.cpu import activation

    return activation.PLATFORM if activation.is_needed() else None
