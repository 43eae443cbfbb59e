"""The installed SGLang, for the tests whose subject differs between versions."""

import pytest

from sglang_lilicorr.host.compat import versions

BEFORE_1_0 = versions.package() == "v0_5"
FROM_1_0 = pytest.mark.skipif(BEFORE_1_0, reason="needs SGLang 1.0")
