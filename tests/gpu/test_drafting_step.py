"""Needs a GPU, torch, Triton and pytest: `pytest --noconftest tests/gpu`."""

import pytest
import torch

from harness.kernels.rig import Rig, Sizes, captured
from harness.kernels.twins import check_awkward_cases, check_rig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_awkward_cases():
    check_awkward_cases("cuda")


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("requests", [1, 7, 64])
def test_a_captured_step_equals_the_twins_on_new_inputs(requests, width):
    torch.manual_seed(0)
    rig = Rig(requests, width, Sizes())
    replay = captured(rig.run)
    for _ in range(2):
        rig.new_inputs()
        replay()
        check_rig(rig)
