"""Under an untested SGLang, selecting us runs the contract checks. Any version imports this."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from sglang_lilicorr.envs import INTERNAL_CHECKED, UNTESTED_SGLANG
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat import versions

DIFFERS = "- "
"""Begins each of the checks' findings."""
_MOST_SHOWN = 30


def is_untested() -> bool:
    return versions.installed_version() not in versions.TESTED


def may_serve() -> bool:
    return not is_untested() or UNTESTED_SGLANG.get()


def guard() -> None:
    """Make selecting one of our algorithms fail with the reason, unless all is well."""
    # SGLang swallows a plugin's Exception, and this path needs none of its interfaces.
    if _is_on_the_command_line() and (reason := _why_not()):
        raise SystemExit(reason)
    # The rest is for `sglang.Engine` and for configuration files.
    if not may_serve():
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        SpeculativeAlgorithm.register(versions.ALGORITHM, validate_server_args=_refuse)(_refuse)
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_missing_default_values")(_check_arguments)


def _is_on_the_command_line() -> bool:
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    flags = dict(pairwise(words))
    return _selects_us(flags.get("--speculative-algorithm"), flags.get("--dllm-algorithm"))


def _selects_us(speculative_algorithm: str | None, dllm_algorithm: str | None) -> bool:
    if dllm_algorithm is None:
        return versions.is_ours(speculative_algorithm, None)
    import dllm_algorithms

    return dllm_algorithm in dllm_algorithms.names()


def _check_arguments(server_args: object, previous: Callable[[object], None]) -> None:
    names = ("speculative_algorithm", "dllm_algorithm")
    if _selects_us(*(getattr(server_args, name, None) for name in names)):
        _refuse(server_args)
    previous(server_args)


def _refuse(_server_args: object) -> None:
    if reason := _why_not():
        raise LiLiCorrError(reason)


@cache
def _why_not() -> str | None:
    if INTERNAL_CHECKED.get():
        return None
    tested, own = " and ".join(versions.TESTED), versions.installed_version()
    opening = f"sglang-lilicorr is tested with SGLang {tested}, but {own} is installed."
    print(opening, "Comparing its interfaces with theirs.", file=sys.stderr)
    differences, fix = _differences(), f"pip install sglang=={[*versions.TESTED][-1]}"
    if differences:
        shown, more = "\n".join(differences[:_MOST_SHOWN]), len(differences) - _MOST_SHOWN
        rest = f"\nand {more} more." if more > 0 else ""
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
    """From another process, since the checks import all that any launch could."""
    command = [sys.executable, "-m", f"{__package__}.contract"]
    env = {UNTESTED_SGLANG.name: "1", INTERNAL_CHECKED.name: "1"}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    found = [line for line in done.stdout.splitlines() if line.startswith(DIFFERS)]
    if done.returncode and not found:
        return [f"{DIFFERS}The checks could not run: {done.stderr.strip().rpartition(chr(10))[2]}"]
    return found
