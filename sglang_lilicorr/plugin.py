"""SGLang's entry points. Both run in every SGLang process, so they import lazily."""


def register() -> None:
    from sglang_lilicorr.host import untested

    if untested.is_untested():
        untested.guard()
    if not untested.may_serve():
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
