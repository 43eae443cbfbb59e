"""Computes the logprobs along each accepted path, where SGLang's scheduler expects them."""

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.logprob_processor import get_token_ids_logprobs, get_top_logprobs
from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_lilicorr.interfaces import is_greedy
from sglang_lilicorr.speculative.sampling.chunks import chunks
from sglang_lilicorr.tree.accept import AcceptResult


def add_logprobs(
    batch: ScheduleBatch, output: LogitsProcessorOutput, accepted: AcceptResult
) -> None:
    """Set the logprob fields of `output`. This overwrites its logits.

    SGLang's own function would make two more copies of all the logits.
    """
    # This view starts as the logits in the tree's order, and ends as the logprobs in the path's.
    logprobs = output.next_token_logits.unflatten(0, accepted.nodes.shape)
    for requests in chunks(logprobs):
        path_index = accepted.nodes[requests, :, None].expand_as(logprobs[requests])
        logits = logprobs[requests].gather(1, path_index)
        if not (is_greedy(batch) or envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()):
            logits /= batch.sampling_info.temperatures[requests, None]
        logprobs[requests] = logits.log_softmax(-1).clamp_(min=torch.finfo(logits.dtype).min)

    flat = logprobs.flatten(0, 1)
    width = accepted.nodes.shape[1]
    output.next_token_logprobs = logprobs.gather(2, accepted.tokens.unsqueeze(2)).squeeze(2)
    if any(counts := batch.top_logprobs_nums or ()):
        counts_by_row = [count for count in counts for _ in range(width)]
        values, tokens = get_top_logprobs(flat, counts_by_row, no_copy_to_cpu=True)
        output.next_token_top_logprobs_val = values
        output.next_token_top_logprobs_idx = tokens
    if any(ids is not None for ids in batch.token_ids_logprobs or ()):
        ids_by_row = [ids for ids in batch.token_ids_logprobs for _ in range(width)]
        values, tokens = get_token_ids_logprobs(flat, ids_by_row, no_copy_to_cpu=True)
        output.next_token_token_ids_logprobs_val = values
        output.next_token_token_ids_logprobs_idx = tokens
