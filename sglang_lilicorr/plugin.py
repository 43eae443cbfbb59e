"""SGLang calls these two entry points in every process that it starts, so they import lazily."""


def register() -> None:
    """Make our algorithms selectable, and set up the CPU platform where it is active."""
    from sglang_lilicorr.host import untested

    if untested.is_untested():
        untested.guard()
    if not untested.may_serve():
        return
    from sglang_lilicorr.host import hooks
    from sglang_lilicorr.host.cpu_platform import activation
    from sglang_lilicorr.host.speculative import algorithm

    algorithm.register()
    hooks.register()
    activation.register()


def activate_cpu_platform() -> str | None:
    """Name our platform's class to SGLang, if this machine has no device that SGLang supports."""
    from sglang_lilicorr.host.cpu_platform import activation

    return activation.PLATFORM if activation.is_needed() else None
