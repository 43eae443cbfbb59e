"""The modules of `host`, for the tests that hold them against SGLang."""

from functools import cache

from sglang.srt.plugins import load_plugins

from harness.stand_ins import flash_attention
from sglang_lilicorr.host.contract import modules as contract
from sglang_lilicorr.host.patching import patches_in


@cache
def modules():
    """With those that need a GPU library."""
    load_plugins()
    flash_attention.import_backend()
    assert contract.failures() == []
    return contract.loaded()


def patches():
    return patches_in(*modules())
