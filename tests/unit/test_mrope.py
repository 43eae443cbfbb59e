"""A drafter's positions under M-RoPE."""

from types import SimpleNamespace

import torch

from sglang_lilicorr.speculative.mrope import shifts


def test_an_image_advances_time_by_its_longer_side():
    # Two tokens of text, an image of 2 x 2, one of text.
    triples = torch.tensor([[0, 1, 2, 2, 2, 2, 4], [0, 1, 2, 2, 3, 3, 4], [0, 1, 2, 3, 2, 3, 4]])
    req = SimpleNamespace(multimodal_inputs=SimpleNamespace(mrope_positions=triples))
    assert (shifts(req, 1, 8) + torch.arange(1, 10)).tolist() == [1, 2, 2, 2, 2, 4, 5, 6, 7]


def test_text_alone_keeps_its_positions():
    assert shifts(SimpleNamespace(multimodal_inputs=None), 5, 2).tolist() == [0, 0, 0]
