"""Sampling masks: the tokens that each draw could have given. SGLang's sampler packs them."""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput, SamplingMaskOutput
from sglang.srt.layers.sampler import Sampler, _SamplingMaskCapture
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.kernels.filters import Filters, truncate
from sglang_lilicorr.speculative.sampling.chunks import chunks
from sglang_lilicorr.tree.accept import AcceptResult

_FIELDS = "token_ids", "lengths", "selected_logprobs", "support_logprobs", "statuses"


def support_of(probs: Tensor, info: SamplingBatchInfo, requests: Tensor) -> _SamplingMaskCapture:
    """`probs` has equally many rows for each of `requests`, and is truncated in place."""
    each = info.top_ks, info.top_ps, info.min_ps
    width = len(probs) // len(requests)
    truncate(probs, Filters(*(part[requests].repeat_interleave(width) for part in each)))
    return _SamplingMaskCapture(probs, None, None, requests)


def add_masks(
    sampler: Sampler, info: SamplingBatchInfo, output: LogitsProcessorOutput, path: AcceptResult
) -> None:
    wanted, parts = info.sampling_mask_batch_indices, []
    logits = output.next_token_logits.unflatten(0, path.nodes.shape)
    for some in chunks(logits[: len(wanted)]):
        requests = wanted[some]
        own = (
            logits[requests.unsqueeze(1), path.nodes[requests]] / info.temperatures[requests, None]
        )
        support = support_of(own.softmax(-1).flatten(0, 1), info, requests)
        rows = torch.arange(len(support.weights), device=own.device)
        support, tokens = support._replace(batch_rows=rows), path.tokens[requests].flatten()
        parts.append(sampler._build_sampling_mask_output(tokens, support, rows))

    shape, with_support = (len(wanted), -1), info.sampling_support_logprobs_capture_indices
    fields = {n: torch.cat([getattr(one, n) for one in parts]).unflatten(0, shape) for n in _FIELDS}
    supports = fields.pop("support_logprobs")
    output.sampling_mask_output = SamplingMaskOutput(
        **fields,
        support_logprobs=None if with_support is None else supports[with_support],
        num_accept_tokens=path.lengths[wanted],
    )
