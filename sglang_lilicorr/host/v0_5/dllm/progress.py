"""A request's progress, kept in the field that SGLang leaves to a diffusion algorithm."""

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.diffusion.block import Block, Choices
from sglang_lilicorr.diffusion.progress import Progress


def progress_of(req: Req) -> Progress:
    return req.dllm_algo_state


def next_block(req: Req, choices: Choices) -> Block:
    config = req.dllm_config
    known = req.origin_input_ids + req.output_ids
    return Block.after(known, config.block_size, config.mask_id, choices)
