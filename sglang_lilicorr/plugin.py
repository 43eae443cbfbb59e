"""SGLang's entry points. Both run in every SGLang process, so they import lazily."""


def register() -> None:
    from sglang_lilicorr.host import untested

    if untested.is_untested():
        untested.guard()
    if not untested.may_serve():
        return
    from sglang_lilicorr.host.cpu_platform import activation
    from sglang_lilicorr.host.diffusion import selection
    from sglang_lilicorr.host.launch import selected
    from sglang_lilicorr.host.speculative import algorithm

    algorithm.register()
    selection.register()
    selected.register()
    activation.register()


def activate_cpu_platform() -> str | None:
    from sglang_lilicorr.host.cpu_platform import activation

    return activation.PLATFORM if activation.is_needed() else None
