"""All that follows a verify, run once at start with the largest batch and the dearest options.

So its kernels are compiled before traffic, and too little memory stops the launch, not a request.
"""

from collections.abc import Mapping

import torch
import triton
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_lilicorr.drafting.chunks import ROWS
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.speculative.step import DecodeStep

Settings = Mapping[str, object]
_GREEDY: Settings = {"top_k": 1, "repetition_penalty": 1.1, "logit_bias": {"0": 1.0}}
_SAMPLING: list[Settings] = [
    {"top_p": 0.9, "min_p": 0.1, "sampling_seed": 0},
    {"sampling_seed": 0},
    {"top_p": 0.9},
]


def rehearse(runner: ModelRunner, step: DecodeStep) -> None:
    """Penalties and logprobs grow with the batch. Draws take a few requests at a time."""
    if triton.knobs.runtime.interpret:  # It compiles nothing, and would take many minutes.
        return
    modes = step.config.modes
    requests, widest = runner.req_to_token_pool.size, max(modes, key=lambda mode: mode.width)
    try:
        shape = requests * widest.width, runner.model_config.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=runner.device)
        for mode in modes:
            chunk = min(requests, max(1, ROWS // mode.width))
            runs = [(_GREEDY, requests if mode == widest else 1)]
            if mode.sampled:
                runs = [(_SAMPLING[-1], chunk)]
            elif mode == widest:
                runs += [(settings, chunk) for settings in _SAMPLING]
            for settings, count in runs:
                own = logits[: count * mode.width].zero_()
                own[:, 0] = 30.0  # A flat softmax would be slow to truncate.
                batch = padding_batch(runner, settings, count)
                step.rehearse(batch, mode, LogitsProcessorOutput(own))
    except torch.OutOfMemoryError as error:
        raise LiLiCorrError(
            f"Too little memory is left to sample {requests} requests of {widest.width} tokens. "
            "Lower --mem-fraction-static, --max-running-requests or "
            f"--speculative-num-draft-tokens. ({error})"
        ) from None


def padding_batch(runner: ModelRunner, settings: Settings, count: int) -> ScheduleBatch:
    """Its requests are in the padding row, all of whose slots are the padding slot."""
    vocab_size = runner.model_config.vocab_size
    reqs = [
        Req(f"rehearsal-{place}", "", [0], SamplingParams(**settings), vocab_size=vocab_size)
        for place in range(count)
    ]
    batch = ScheduleBatch(
        reqs=reqs,
        device=runner.device,
        model_config=runner.model_config,
        req_to_token_pool=runner.req_to_token_pool,
        req_pool_indices=torch.zeros(count, dtype=torch.long, device=runner.device),
        seq_lens=torch.ones(count, dtype=torch.long, device=runner.device),
        seq_lens_cpu=torch.ones(count, dtype=torch.long),
        return_logprob=True,
    )
    batch.sampling_info = SamplingBatchInfo.from_schedule_batch(batch, vocab_size)
    return batch
