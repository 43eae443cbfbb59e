"""The installed SGLang, for the tests whose subject differs between versions."""

import pytest

from sglang_lilicorr import sglang_version

BEFORE_1_0 = sglang_version.compat_package() == "v0_5"
FROM_1_0 = pytest.mark.skipif(BEFORE_1_0, reason="needs SGLang 1.0")
