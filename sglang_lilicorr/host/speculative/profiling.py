"""The step's costs before the first request: timed on padding, and kept for the next launch."""

import hashlib
import logging
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
import triton
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel, get_server_args
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.launch.attention_backends import step_backends
from sglang_lilicorr.host.launch.staging import cache_folder
from sglang_lilicorr.host.scheduler.ranks import Ranks
from sglang_lilicorr.host.speculative.rehearsal import padding_batch, within_memory
from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.hardware import processor_name
from sglang_lilicorr.speculative.step import DecodeStep
from sglang_lilicorr.width.costs import Load, Timing
from sglang_lilicorr.width.profile import profile

logger = logging.getLogger(__name__)

_FORMAT = 2


def fit_costs(runner: ModelRunner, step: DecodeStep, ranks: Ranks) -> None:
    widths, costs = step.config.widths, step.widths.policy.costs
    if len(widths) == 1 or triton.knobs.runtime.interpret:
        return
    path, started = _path_of(runner, step), time.perf_counter()
    timings: list[Timing] = []
    with suppress(OSError, msgspec.DecodeError):  # Then the steps are timed again.
        timings = msgspec.json.decode(path.read_bytes(), type=list[Timing])
    is_whole = bool(timings) and all(one.width in widths and one.seconds > 0 for one in timings)
    if ranks.from_the_first(int(is_whole)):
        if is_whole:
            costs.fit(timings)
        logger.info("LILICORR reads its step times from %s.", path)
        return

    requests = runner.req_to_token_pool.size
    longest = min(runner.model_config.context_len, runner.max_total_num_tokens) - widths[-1]
    most = Load(requests, max(1, longest))
    try:
        with within_memory(requests, widths[-1]):
            time_step = partial(_time, runner, step)
            timings = profile(time_step, costs, widths, most, ranks.from_the_first)
    except LiLiCorrError:
        raise  # Too little memory for a step would end the server at a later request.
    except Exception:
        if get_parallel().tp_size > 1:
            raise  # The other ranks may be waiting for this one inside a forward.
        costs.reset()
        logger.warning(
            "LILICORR could not time its steps. It starts on its first guesses of their cost, "
            "and corrects them while serving. The output is exact either way.",
            exc_info=True,
        )
        return
    logger.info("LILICORR timed %d steps in %.1f s.", len(timings), time.perf_counter() - started)
    if ranks.is_leader:
        try:
            with replacing(path) as scratch:
                scratch.write_bytes(msgspec.json.encode(timings))
        except OSError as error:
            logger.warning("The next launch will time them again: %s", error)


def _time(runner: ModelRunner, step: DecodeStep, load: Load, width: int) -> float:
    settings = {} if load.is_sampling else {"top_k": 1}
    batch = padding_batch(runner, settings, load.requests, load.cached // load.requests)
    batch.forward_mode, batch.return_logprob = ForwardMode.DECODE, False
    batch.spec_algorithm, batch.multimodal_inputs = runner.spec_algorithm, [None] * load.requests
    batch.tree_cache = SimpleNamespace(page_size=runner.page_size)
    batch.mamba_lazy_spec_track_positions_cpu = [0] * load.requests
    if names.require_mlp_sync():  # Every DP group takes this same step.
        groups = get_parallel().num_dp_ranks if names.require_mlp_tp_gather() else 1
        batch.global_num_tokens = batch.global_num_tokens_for_logprob = [load.requests] * groups
        batch.can_run_decode_cuda_graph = True
    # Equal tokens would all take the same experts.
    tokens = torch.arange(load.requests, device=runner.device) * 37 % runner.model_config.vocab_size
    batch.spec_info = make_draft_input_v2(bonus_tokens=tokens, new_seq_lens=batch.seq_lens)
    device = torch.get_device_module(runner.device)
    device.synchronize()
    started = time.perf_counter()
    step.run_at(width, batch, lambda _lengths: None, None)
    device.synchronize()
    seconds = time.perf_counter() - started
    step.state.flush_backlog()
    return seconds


def _path_of(runner: ModelRunner, step: DecodeStep) -> Path:
    """The staged drafter's path stands for both models."""
    args, config = resolving_view(get_server_args()), step.config
    device = torch.cuda.get_device_name() if runner.device == "cuda" else processor_name()
    facts = (
        [device, torch.get_num_threads(), *map(version, ("sglang-lilicorr", "sglang", "torch"))],
        [args.speculative_draft_model_path, runner.dtype, args.quantization, args.kv_cache_dtype],
        [step_backends(get_server_args()), args.speculative_draft_attention_backend],
        [args.tp_size, args.ep_size, args.cuda_graph_config.decode, runner.req_to_token_pool.size],
        [config.shape, config.widths, config.uses_head, config.uses_lookup, config.uses_shortlist],
        [config.window, args.enable_lora, args.attn_dp_size, args.moe_a2a_backend],
        [runner.device == "cpu" and native.library() is not None],
    )
    name = f"steps-v{_FORMAT}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"
    return cache_folder() / name
