import pytest
import torch

from sglang_lilicorr.runtime.block import Window


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_moves_are_right_for_a_kernel_that_ignores_strides(depth):
    slots = torch.arange(100, 112).view(2, 6)
    nodes = torch.tensor([[0, 2, 3, 5], [0, 1, 4, 5]])[:, : depth + 1]
    moves = Window(None, None, None, slots, None, None).moves(nodes)
    to, source = (part.as_strided((2, depth), (depth, 1)).tolist() for part in moves)
    assert to == [[101, 102, 103][:depth], [107, 108, 109][:depth]]
    assert source == [[102, 103, 105][:depth], [107, 110, 111][:depth]]
