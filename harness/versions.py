"""The installed SGLang, for the tests whose subject differs between versions."""

from sglang_lilicorr.host import compat

BEFORE_1_0 = compat.package() == "v0_5"
