"""One token a node, drawn by SGLang's own sampler as plain decoding draws it at that position."""

import dataclasses
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps")


def pick(sampler: Any, logits: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """Picks [N, Q] for logits [N * Q, V].

    The logit bias is added in place. The logits survive only if the batch wants logprobs.
    """
    info = batch.sampling_info
    requests, width = positions.shape
    if info.logit_bias is not None:
        logits.unflatten(0, (requests, width)).add_(info.logit_bias.unsqueeze(1))
    if not info.is_all_greedy:
        per_node = {name: getattr(info, name).repeat_interleave(width, 0) for name in _PER_REQUEST}
        info = dataclasses.replace(info, **per_node)
        if batch.return_logprob:
            logits = logits.clone()
    picks = sampler(
        LogitsProcessorOutput(next_token_logits=logits),
        info,
        return_logprob=False,
        top_logprobs_nums=None,
        token_ids_logprobs=None,
        positions=positions.flatten(),
    )
    return picks.view(requests, width).long()
