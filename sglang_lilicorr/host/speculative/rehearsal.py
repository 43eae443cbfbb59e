"""All that follows a verify, run once at start with the largest batch and the dearest options.

So its kernels are compiled before traffic, and too little memory stops the launch, not a request.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import triton
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.installed import sampling
from sglang_lilicorr.speculative.sampling.chunks import CHUNK_ROWS
from sglang_lilicorr.speculative.step import DecodeStep

Settings = Mapping[str, object]
_GREEDY: Settings = {"top_k": 1, "repetition_penalty": 1.1, "logit_bias": {"0": 1.0}}
_SAMPLING: list[Settings] = [
    {"top_p": 0.9, "min_p": 0.1, "sampling_seed": 0},
    {"sampling_seed": 0},
    {"top_p": 0.9, "min_p": 0.1},
    {"top_p": 0.9},
]


def rehearse(runner: ModelRunner, step: DecodeStep) -> None:
    """Penalties and logprobs grow with the batch. Draws take a few requests at a time."""
    if triton.knobs.runtime.interpret:  # It compiles nothing, and would take many minutes.
        return
    requests, widest = runner.req_to_token_pool.size, step.config.shape.width
    with within_memory(requests, widest):
        shape = requests * widest, runner.model_config.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=runner.device)
        runs = [(_GREEDY, 1, width) for width in step.config.widths[:-1]]
        runs += [
            (settings, min(requests, max(1, CHUNK_ROWS // widest)), widest)
            for settings in _SAMPLING
        ]
        for settings, count, width in [*runs, (_GREEDY, requests, widest)]:
            own = logits[: count * width].zero_()
            own[:, 0] = 30.0  # A flat softmax would be slow to truncate.
            step.rehearse(padding_batch(runner, settings, count), width, LogitsProcessorOutput(own))


@contextmanager
def within_memory(requests: int, widest: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LiLiCorrError(
            f"Too little memory is left to sample {requests} requests of {widest} tokens. "
            "Lower --mem-fraction-static, --max-running-requests or "
            f"--speculative-num-draft-tokens. ({error})"
        ) from None


def padding_batch(
    runner: ModelRunner, settings: Settings, count: int, length: int = 1
) -> ScheduleBatch:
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
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        req_pool_indices=torch.zeros(count, dtype=torch.long, device=runner.device),
        seq_lens=torch.full((count,), length, device=runner.device),
        seq_lens_cpu=torch.full((count,), length),
        return_logprob=True,
    )
    batch.sampling_info = sampling.state_of(batch)
    return batch
