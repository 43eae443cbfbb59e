"""`lilicorr patches` prints what this package changes in SGLang."""

import textwrap

from sglang_lilicorr.errors import LiLiCorrError

_LINE_WIDTH = 100


def patches() -> None:
    """List our patches to SGLang by process and launch, with their reasons and when they can go."""
    from sglang_lilicorr.host import patches as listed
    from sglang_lilicorr.host.contract import modules
    from sglang_lilicorr.sglang_version import TESTED, installed_version

    if failures := modules.failures():
        raise LiLiCorrError(
            f"The patches do not load under SGLang {installed_version()}. {failures[0]}. "
            f"Install SGLang {' or '.join(TESTED)}."
        )
    for group in listed.GROUPS:
        print(f"# Process: {group.process}. Launch: {group.launch}.\n")
        for patch in listed.load(group):
            print(*patch.targets, sep="\n")
            _print_field("Declared in", patch.hook.__module__)
            _print_field("Why", patch.why)
            _print_field("Can go when", patch.remove_when)
            print()
    print(
        f"SGLang {installed_version()}: {listed.count_places(listed.GROUPS)} places are patched, "
        f"{listed.count_places(listed.CPU_GROUPS)} of them only on the CPU platform."
    )


def _print_field(label: str, text: str) -> None:
    line = f"{label}: {' '.join(text.split())}"
    print(textwrap.fill(line, _LINE_WIDTH, initial_indent="  ", subsequent_indent="    "))
