"""The modules of `host`, for the tests that hold them against SGLang."""

import importlib
import pkgutil
from functools import cache

from sglang.srt.plugins import load_plugins

from harness.stand_ins import flash_attention
from sglang_lilicorr import host
from sglang_lilicorr.host import compat
from sglang_lilicorr.host.patching import patches_in


@cache
def modules():
    load_plugins()
    flash_attention.import_backend()
    found = pkgutil.walk_packages(host.__path__, f"{host.__name__}.")
    others = {*compat.TESTED.values()} - {compat.package()}
    return [
        importlib.import_module(one.name) for one in found if not others & {*one.name.split(".")}
    ]


def patches():
    return patches_in(*modules())
