"""Under an untested version of SGLang, this module runs the contract checks when we are selected.

It must import under any version, so it uses nothing of SGLang's at its top level.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from sglang_lilicorr import sglang_version
from sglang_lilicorr.envs import INTERNAL_CHECKED, UNTESTED_SGLANG
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host import selection

FINDING_PREFIX = "- "
"""The contract checks begin each line that reports a difference with this."""
_MAX_FINDINGS_SHOWN = 30


def is_untested() -> bool:
    return sglang_version.installed_version() not in sglang_version.TESTED


def may_serve() -> bool:
    """Tell whether this SGLang is tested, or the user has agreed to serve on an untested one."""
    return not is_untested() or UNTESTED_SGLANG.get()


def guard() -> None:
    """Make a launch that selects us fail, unless the checks pass and the user has agreed."""
    # SGLang swallows a plugin's Exception, but not SystemExit. Reading the command line also works
    # if SGLang has changed the interfaces that the rest of this function uses.
    if _is_on_the_command_line() and (reason := _why_refused()):
        raise SystemExit(reason)
    # `sglang.Engine` and a configuration file select us without the command line.
    if not may_serve():
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        # Our real algorithm is not registered, so this one gives the reason in its place.
        register = SpeculativeAlgorithm.register(selection.ALGORITHM, validate_server_args=_refuse)
        register(_refuse)
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_missing_default_values")(_check_arguments)


def _is_on_the_command_line() -> bool:
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    word_after = dict(pairwise(words))
    speculative_algorithm = word_after.get("--speculative-algorithm")
    return _selects_us(speculative_algorithm, word_after.get("--dllm-algorithm"))


def _selects_us(speculative_algorithm: str | None, dllm_algorithm: str | None) -> bool:
    """Unlike `is_ours`, this does not need SGLang's table of diffusion algorithms."""
    if dllm_algorithm is None:
        return selection.is_ours(speculative_algorithm, None)
    import dllm_algorithms

    return dllm_algorithm in dllm_algorithms.names()


def _check_arguments(server_args: object, previous: Callable[[object], None]) -> None:
    speculative_algorithm = getattr(server_args, "speculative_algorithm", None)
    dllm_algorithm = getattr(server_args, "dllm_algorithm", None)
    if _selects_us(speculative_algorithm, dllm_algorithm):
        _refuse(server_args)
    previous(server_args)


def _refuse(_server_args: object) -> None:
    if reason := _why_refused():
        raise LiLiCorrError(reason)


@cache
def _why_refused() -> str | None:
    if INTERNAL_CHECKED.get():
        return None
    tested = list(sglang_version.TESTED)
    opening = (
        f"sglang-lilicorr is tested with SGLang {' and '.join(tested)}, but "
        f"{sglang_version.installed_version()} is installed."
    )
    fix = f"pip install sglang=={tested[-1]}"
    print(opening, "Comparing its interfaces with theirs.", file=sys.stderr)
    if differences := _differences():
        shown = "\n".join(differences[:_MAX_FINDINGS_SHOWN])
        hidden = len(differences) - _MAX_FINDINGS_SHOWN
        rest = f"\nand {hidden} more." if hidden > 0 else ""
        return f"{opening} It differs in what we use:\n{shown}{rest}\nRun: {fix}"
    if not may_serve():
        return (
            f"{opening} The interfaces that we use are unchanged, though their behaviour may not "
            f"be. To go on, set {UNTESTED_SGLANG.name}=1, and compare some answers with plain "
            f"decoding's. Or run: {fix}"
        )
    INTERNAL_CHECKED.set("1")
    return None


def _differences() -> list[str]:
    """Run the checks in another process, since they import all that any launch could need."""
    command = [sys.executable, "-m", f"{__package__}.contract"]
    env = {UNTESTED_SGLANG.name: "1", INTERNAL_CHECKED.name: "1"}
    checks = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    findings = [line for line in checks.stdout.splitlines() if line.startswith(FINDING_PREFIX)]
    if checks.returncode and not findings:
        last_error_line = checks.stderr.strip().rpartition("\n")[2]
        return [f"{FINDING_PREFIX}The checks could not run: {last_error_line}"]
    return findings
