"""This module checks and completes the launch arguments of a diffusion server of ours."""

import logging

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.dllm.algorithm import algo_name_to_cls
from sglang.srt.dllm.config import DllmConfig
from sglang.srt.runtime_context import get_platform
from sglang.srt.server_args import ServerArgs

import dllm_algorithms
from sglang_lilicorr.envs import RECORD
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.launch.diffusion_config import (
    MASK_EACH_ROW,
    STORE_BEFORE_READING,
    is_causal,
    load_config,
    lookahead_of,
    rows_of,
)
from sglang_lilicorr.host.launch.refusals import DIFFUSION, refused_flags

logger = logging.getLogger(__name__)


def plan(server_args: ServerArgs) -> None:
    """Check everything before a model loads, and choose the defaults that differ from stock's."""
    args = resolving_view(server_args)
    name = args.dllm_algorithm
    if name not in dllm_algorithms.names():
        raise LiLiCorrError(
            f"There is no --dllm-algorithm {name}. Choose one of "
            f"{', '.join(dllm_algorithms.names())}; "
            f"or stock SGLang's {', '.join(algo_name_to_cls)}."
        )
    config = load_config(server_args)
    _check_flags(args, config)
    if RECORD.get():
        logger.warning("SGLANG_LILICORR_RECORD has no effect: a diffusion model has no drafter.")
    backend = args.prefill_attention_backend or args.attention_backend
    backend = backend or ("flashinfer" if is_causal(config) else _fastest_backend(server_args))
    _check_backend(backend, config)
    declare_resolution(
        server_args,
        "sglang-lilicorr",
        attention_backend=args.attention_backend or backend,
        max_running_requests=config.max_running_requests,
        disable_prefill_cuda_graph=True,  # Prompts run as rows of the block graph.
    )
    if args.cuda_graph_max_bs_decode is None and args.cuda_graph_bs_decode is None:
        # SGLang's graphs would hold one row for each request, and fuller forwards would be eager.
        declare_resolution(server_args, "sglang-lilicorr", cuda_graph_max_bs_decode=rows_of(config))


def _check_flags(args: ServerArgs, config: DllmConfig) -> None:
    refused = refused_flags(args, DIFFUSION)
    page_size = args.page_size
    if page_size and page_size < config.block_size and config.block_size % page_size:
        refused.append(f"--page-size {page_size} with blocks of {config.block_size}")
    # The prefix cache makes a block a page, and SGLang's GPU allocator needs a power of two.
    if args.device == "cuda" and config.block_size.bit_count() > 1 and not args.disable_radix_cache:
        raise LiLiCorrError(
            f"On a GPU, blocks of {config.block_size} need --disable-radix-cache. Add that, or set "
            "block_size to a power of two."
        )
    if refused:
        raise LiLiCorrError(
            f"--dllm-algorithm {args.dllm_algorithm} does not support {', '.join(refused)}. "
            "Remove that."
        )


def _check_backend(backend: str, config: DllmConfig) -> None:
    if is_causal(config) and backend not in MASK_EACH_ROW:
        raise LiLiCorrError(
            f"This model reads its known text causally, but on {backend} attention no row can be "
            "causal. Leave out --attention-backend."
        )
    if backend not in STORE_BEFORE_READING and lookahead_of(config):
        raise LiLiCorrError(
            f"On {backend} attention no row can read another's KV, which lookahead needs. Leave "
            "out `lookahead` or --attention-backend."
        )
    if backend not in STORE_BEFORE_READING:
        logger.warning(
            "On %s attention, each finished block and each block of a prompt costs a forward of "
            "its own, and there is no lookahead. Leave out --attention-backend to avoid that.",
            backend,
        )


def _fastest_backend(server_args: ServerArgs) -> str:
    """Prefer FlashAttention, then FlashInfer, then Triton.

    The first two spread a long prefix over the GPU, and fill their tiles with all queries that
    share a KV head. Triton's kernel does neither, so a block of 4 uses 4 of a tile's 128 rows.
    """
    platform = get_platform()
    if platform.is_hopper_with_cuda_12_3:
        return "fa3"
    has_flashinfer = platform.has_flashinfer and names.flashinfer_serves(
        model_config_of(server_args)
    )
    return "flashinfer" if has_flashinfer else "triton"
