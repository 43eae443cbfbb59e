"""The logprobs along each accepted path, in the fields where SGLang's scheduler reads them."""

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
    """The logits are used up. SGLang's own function would make two more copies of them all."""
    info, width = batch.sampling_info, accepted.nodes.shape[1]
    logprobs = output.next_token_logits.unflatten(0, accepted.nodes.shape)
    for some in chunks(logprobs):
        logits = logprobs[some].gather(1, accepted.nodes[some, :, None].expand_as(logprobs[some]))
        if not (is_greedy(batch) or envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()):
            logits /= info.temperatures[some, None]
        logprobs[some] = logits.log_softmax(-1).clamp_(min=torch.finfo(logits.dtype).min)

    flat = logprobs.flatten(0, 1)
    output.next_token_logprobs = logprobs.gather(2, accepted.tokens.unsqueeze(2)).squeeze(2)
    if any(counts := batch.top_logprobs_nums or ()):
        each = [count for count in counts for _ in range(width)]
        top = get_top_logprobs(flat, each, no_copy_to_cpu=True)
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = top
    if any(ids is not None for ids in batch.token_ids_logprobs or ()):
        each = [ids for ids in batch.token_ids_logprobs for _ in range(width)]
        named = get_token_ids_logprobs(flat, each, no_copy_to_cpu=True)
        output.next_token_token_ids_logprobs_val, output.next_token_token_ids_logprobs_idx = named
