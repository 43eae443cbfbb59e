"""Starts a new LiLiCorr head as a copy of the backbone's marginals.

The head's score is a cosine between two candidates' vectors, and nothing adds the backbone's
log-probability to it. So a head with random weights must first relearn the marginals. Here two
channels carry each candidate's log-probability straight through to the score. The other channels
see the tokens, and start with no effect.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sglang_lilicorr.model.head import LiLiCorrHead

# A transition's score is the cosine between `out_head`'s vector for leaving one candidate and
# `in_head`'s for entering the next. The second starts as (value, unit, 0, 0, ...), where the value
# grows with the log-probability and the unit is a constant. No norm on the way changes their ratio.
_VALUE = 0
_UNIT = 1
_RESERVED = 2
_LOWEST_GAP = -8.0
"""A candidate that is further below the best one than this, in nats, gets the same score."""
_LEAVING_NOISE = 0.5
"""The length of the random part of a vector for leaving a candidate, whose first channel is 1."""
_TOKEN_SIZE = 0.7
"""The standard deviation of each channel of a projected token."""
_FITTED_SLOTS = 4096
_RIDGE = 1e-4


@torch.no_grad()
def start_as_marginals(head: LiLiCorrHead, embeddings: Tensor) -> None:
    """`embeddings` [N, H] are those of some usual candidates, each as often as it occurs."""
    width = head.config.hidden_size
    # The reserved channels are this large, so that training's steps hardly disturb them.
    unit = width**0.5 / 2
    if isinstance(head.token_proj, nn.Linear):
        _whiten(head.token_proj, embeddings.float())
        _clear_reserved(head.token_proj)
    _clear_reserved(head.pass_hidden_proj)
    _fit_features(head, unit)
    for name, parameter in head.layers.named_parameters():
        if "out_proj" in name or "down_proj" in name:
            parameter.zero_()  # Each layer starts as the identity.

    # Since silu(x) - silu(-x) = x, a pair of factors carries one channel through unchanged.
    _clear_reserved(head.factor_input_proj, 2 * _RESERVED)
    head.in_head.weight.zero_()
    head.in_head.bias.zero_()
    for channel in (_VALUE, _UNIT):
        for factor, sign in enumerate((1, -1), 2 * channel):
            head.factor_input_proj.weight[factor, channel] = sign
            head.in_head.weight[channel, factor] = sign

    # A vector for leaving reads only the value. Its random part gives `in_head` a gradient.
    head.out_head.weight[:, : 2 * _RESERVED] = 0
    for leaving, input_size in ((head.out_head, 0.3), (head.anchor_out_head, 1.0)):
        spread = _LEAVING_NOISE * unit / (input_size * leaving.weight.numel() ** 0.5)
        leaving.weight.mul_(spread / leaving.weight.std())
        leaving.bias.zero_()
        _clear_reserved(leaving)
        leaving.bias[_VALUE] = unit


def _clear_reserved(layer: nn.Linear, count: int = _RESERVED) -> None:
    layer.weight[:count] = 0
    layer.bias[:count] = 0


def _whiten(projection: nn.Linear, embeddings: Tensor) -> None:
    """Project on the embeddings' principal components, all brought to one size.

    Embeddings are small and share a large mean, so a random projection hardly tells tokens apart.
    """
    mean = embeddings.mean(0)
    variances, directions = torch.linalg.eigh((embeddings - mean).T.cov())
    variances = variances.clamp(min=float(variances.mean()) / 4)
    rows = (directions * (_TOKEN_SIZE / variances.sqrt())).T[-projection.out_features :]
    projection.weight.copy_(rows)
    projection.bias.copy_(-rows @ mean)


def _fit_features(head: LiLiCorrHead, unit: float) -> None:
    """Make the feature MLP write each candidate's value, by ridge regression on made-up slots.

    The features pass a LayerNorm, so no choice of weights copies the log-probability exactly.
    """
    device = head.slot_embedding.device
    topk = head.config.candidate_topk
    # These distributions range from flat to certain.
    logits = torch.randn(_FITTED_SLOTS, 32 * topk) * torch.linspace(0.5, 6, _FITTED_SLOTS)[:, None]
    log_probs = logits.log_softmax(-1).topk(topk).values[None].to(device)
    gaps = (log_probs - log_probs[..., :1]).clamp(min=_LOWEST_GAP).flatten()
    scale = head.config.logit_scale / (1 + _LEAVING_NOISE**2) ** 0.5
    cosines = ((gaps - _LOWEST_GAP / 2) / scale).clamp(-0.9, 0.9)
    values = unit * cosines.asin().tan()

    mlp = head.feature_mlp
    mlp.up_proj.weight.normal_(0, 2)
    mlp.up_proj.bias.normal_(0, 2)
    mlp.down_proj.weight.mul_(0.2)
    features = head.feature_norm(head.features(log_probs, head.places(1)))
    inputs = F.pad(F.silu(mlp.up_proj(features)).flatten(0, 2), (0, 1), value=1.0).double()
    # An error matters only for a candidate that is likely.
    weighted = inputs.T * (gaps / 2).exp()
    ridge = _RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=device)
    solution = torch.linalg.solve(weighted @ inputs + ridge, weighted @ values.double())
    _clear_reserved(mlp.down_proj)
    mlp.down_proj.weight[_VALUE] = solution[:-1]
    mlp.down_proj.bias[_VALUE] = solution[-1]
    mlp.down_proj.bias[_UNIT] = unit
