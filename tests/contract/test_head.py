"""Our head against stock SGLang's, on the same weights."""

from dataclasses import asdict, replace

import pytest
import torch
from sglang.srt.models.lilicorr import LiLiCorrHead as StockHead
from sglang.srt.speculative.lilicorr_utils import LiLiCorrConfig

from harness.models import tiny
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.tensors import HEAD_PREFIX
from sglang_lilicorr.model.head import LiLiCorrHead


@torch.no_grad()
def largest_difference(config, tensors, slots):
    state = {k.removeprefix(HEAD_PREFIX): v for k, v in tensors.items() if HEAD_PREFIX in k}
    ours = LiLiCorrHead(config)
    stock = StockHead(
        model_hidden_size=config.hidden_size,
        block_size=config.block_size,
        rms_norm_eps=config.rms_norm_eps,
        config=LiLiCorrConfig(**asdict(config.head)),
    )
    for head in (ours, stock):
        head.load_state_dict(state)
    stock.set_active_block_size(slots + 1)
    stock.materialize_inference_buffers(torch.device("cpu"), torch.float32)

    torch.manual_seed(0)
    topk, width = config.head.candidate_topk, config.hidden_size
    embeds, hidden = torch.randn(3, slots, topk, width) * 0.1, torch.randn(3, slots, width)
    log_probs = (torch.randn(3, slots, 100) * 3).log_softmax(-1).topk(topk).values
    anchor = torch.randn(3, width)
    start, pairs = stock.log_factors(
        *stock.score(
            token_embeddings=embeds[:, None],
            candidate_log_probs=log_probs[:, None],
            pass_hidden=hidden[:, None],
            anchor_hidden=anchor[:, None],
            anchor_valid=torch.ones(3, 1),
        )
    )
    expected = torch.cat([start[:, :, None].expand(-1, -1, topk, -1), pairs[:, 0]], dim=1)
    return float((ours(embeds, log_probs, hidden, anchor) - expected).abs().max())


@pytest.mark.parametrize("slots", [7, 3, 1])
def test_the_starters_scores(slots, starter):
    assert largest_difference(*load_drafter(starter), slots) < 1e-4


@pytest.mark.parametrize("change", [{}, {"candidate_topk": 1}, {"hidden_size": 64}])
def test_other_geometries(change):
    config = tiny.drafter_config()
    config = replace(config, head=replace(config.head, **change))
    assert largest_difference(config, tiny.random_tensors(config), config.num_slots) < 1e-4
