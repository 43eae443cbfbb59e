"""SGLang's entry points. Both run in every SGLang process, so they import lazily."""


def register() -> None:
    from sglang_lilicorr.host import compat

    if not compat.is_supported():
        compat.refuse_when_selected()
        return
    from sglang_lilicorr.host.adapters.cpu import activation
    from sglang_lilicorr.host.adapters.dllm import selection
    from sglang_lilicorr.host.adapters.launch import algorithm, selected

    algorithm.register()
    selection.register()
    selected.register()
    activation.register()


def activate_cpu_platform() -> str | None:
    from sglang_lilicorr.host.adapters.cpu import activation

    return activation.PLATFORM if activation.is_needed() else None
