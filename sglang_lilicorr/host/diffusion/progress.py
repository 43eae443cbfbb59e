"""Keeps a request's progress in the field that SGLang reserves for a diffusion algorithm."""

import copy

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.diffusion.block import Block, RequestOptions
from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.host.launch.diffusion_config import is_causal


def progress_of(req: Req) -> Progress:
    return req.dllm_algo_state


def begin(req: Req, options: RequestOptions) -> None:
    """Give a newly admitted request its progress, at the first block of its answer."""
    size = req.dllm_config.block_size
    mask_id = req.dllm_config.mask_id
    prompt = req.origin_input_ids
    last_start = len(prompt) + req.sampling_params.max_new_tokens - 1
    known = prompt + req.output_ids
    block = Block.after(known, size, mask_id, options)
    if is_causal(req.dllm_config):
        # A causal model's blocks start right after the known text, not on a grid of block sizes.
        block = Block(
            options, start=len(known), given=0, tokens=[mask_id] * size, written_at=[0] * size
        )
        # With this flag, SGLang ends a cached prefix before the last known token. We set it on a
        # copy, because the graph runner shares the configuration and must not see the flag.
        req.dllm_config = copy.copy(req.dllm_config)
        req.dllm_config.requires_separate_context_encoding = True
    req.dllm_algo_state = Progress(block, last_start)
