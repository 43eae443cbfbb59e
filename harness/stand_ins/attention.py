"""What both libraries' kernels compute for one request."""

import torch


def attend(q, k, v, scale, cap, causal, window=(-1, -1), mask=None):
    """The output [Q, heads, D] and log-sum-exp [Q, heads]. The queries are the last keys."""
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = torch.zeros_like(back, dtype=torch.bool) if mask is None else ~mask
    left, right = window[0], 0 if causal else window[1]
    if left >= 0:
        hidden |= back > left
    if right >= 0:
        hidden |= -back > right
    scores.masked_fill_(hidden, -torch.inf)
    output = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).nan_to_num_(), v.float())
    return output.flatten(1, 2), scores.logsumexp(-1).flatten(0, 1).T
