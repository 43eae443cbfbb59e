"""A request's progress, kept in the field that SGLang leaves to a diffusion algorithm."""

import copy

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.diffusion.block import Block, RequestOptions
from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.host.launch.diffusion_config import is_causal


def progress_of(req: Req) -> Progress:
    return req.dllm_algo_state


def begin(req: Req, choices: RequestOptions) -> None:
    size, prompt = req.dllm_config.block_size, req.origin_input_ids
    last_start = len(prompt) + req.sampling_params.max_new_tokens - 1
    known, mask_id = prompt + req.output_ids, req.dllm_config.mask_id
    block = Block.after(known, size, mask_id, choices)
    if is_causal(req.dllm_config):
        block = Block(choices, len(known), 0, [mask_id] * size, [0] * size)
        # A cached prefix then ends before the last known token. Graphs must not see this flag.
        req.dllm_config = copy.copy(req.dllm_config)
        req.dllm_config.requires_separate_context_encoding = True
    req.dllm_algo_state = Progress(block, last_start)
