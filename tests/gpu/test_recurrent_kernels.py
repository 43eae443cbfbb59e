"""Needs a GPU, torch, Triton and pytest: `pytest --noconftest tests/gpu`."""

import pytest
import torch

from harness.kernels import recurrent_cases as cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZES = cases.QWEN35_27B, cases.KIMI_LINEAR, cases.KIMI_LINEAR, cases.NEMOTRON


@pytest.mark.parametrize("width", [1, 12, 32, 64])
@pytest.mark.parametrize(("kind", "sizes"), [*zip(cases.KINDS, SIZES, strict=True)])
def test_they_equal_their_twins(kind, sizes, width):
    with torch.device("cuda"):
        cases.check_against_twins(kind, 3, width, sizes._replace(layers=2))
