"""A request's progress, kept in the field that SGLang leaves to a diffusion algorithm."""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler

from sglang_lilicorr.diffusion.block import Block, Choices
from sglang_lilicorr.diffusion.progress import Progress


def progress_of(req: Req) -> Progress:
    return req.dllm_algo_state


def begin(scheduler: Scheduler, req: Req, choices: Choices) -> None:
    size, prompt = req.dllm_config.block_size, req.origin_input_ids
    room = min(scheduler.model_config.context_len, scheduler.max_total_num_tokens)
    last_start = min(len(prompt) + req.sampling_params.max_new_tokens - 1, room - size)
    block = Block.after(prompt + req.output_ids, size, req.dllm_config.mask_id, choices)
    req.dllm_algo_state = Progress(block, last_start)
