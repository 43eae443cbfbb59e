"""One token a node, drawn by SGLang's own sampler as plain decoding draws it at that position."""

import dataclasses
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

from sglang_lilicorr.drafting.rejection import Proposal, reject_or_keep, truncate
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.runtime.verifier import Verdict

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps")


def allows_rejection(batch: Any) -> bool:
    """Rejection would change a seeded text, and SGLang's samplers disagree about min-p."""
    info = batch.sampling_info
    if info.is_any_greedy or info.need_min_p_sampling:
        return False
    return all(req.sampling_params.sampling_seed is None for req in batch.reqs)


def pick(
    sampler: Any, batch: Any, verdict: Verdict, tree: Tree, proposal: Proposal | None
) -> Tensor:
    """[N, Q]: the target's token after each node.

    The logit bias is added in place. The logits survive only if the batch wants logprobs.
    """
    info, logits, positions = (
        batch.sampling_info,
        verdict.output.next_token_logits,
        verdict.positions,
    )
    requests, width = positions.shape
    by_request = logits.unflatten(0, (requests, width))
    if info.logit_bias is not None:
        by_request.add_(info.logit_bias.unsqueeze(1))
    if proposal is not None:
        sampler._preprocess_logits(logits, info)
        probs = (by_request / info.temperatures.unsqueeze(1)).softmax(-1)
        if info.need_top_k_sampling or info.need_top_p_sampling:
            probs = truncate(probs, info.top_ks, info.top_ps)
        return reject_or_keep(probs, tree.tokens, proposal)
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
    return picks.view(requests, width)
