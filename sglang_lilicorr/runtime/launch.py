"""The launch arguments of a LILICORR server: defaults, the draft's shape and its backend."""

import logging
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.overrides import (
    attention_backends_of,
    declare_resolution,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.speculative_hook import _resolve_dflash_draft_attention_backend

from sglang_lilicorr.bundled import bundled_drafter
from sglang_lilicorr.checkpoint.fit import check_fit
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.locate import locate
from sglang_lilicorr.checkpoint.rotation import fit_to
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.drafting.width import Mode
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.runtime import staging
from sglang_lilicorr.runtime.compat import ALGORITHM
from sglang_lilicorr.runtime.gguf_target import declare_rope
from sglang_lilicorr.runtime.refusals import check_launch
from sglang_lilicorr.runtime.shape import DraftShape, resolve_shape
from sglang_lilicorr.runtime.switches import Switches
from sglang_lilicorr.runtime.taps import needs_hooks
from sglang_lilicorr.runtime.targets import check_shards, why_no_tree

logger = logging.getLogger(__name__)

_MAX_RUNNING_REQUESTS = 48  # As for SGLang's own speculative algorithms.


def plan(server_args: Any) -> None:
    """Check the drafter and fix the shape, which decides SGLang's default attention backend."""
    args = resolving_view(server_args)
    check_launch(args)
    declare_rope(server_args)
    source = _drafter_source(args)
    config, tensors = load_drafter(source)  # Refuse now, not after the target has loaded.
    target, files = model_config_of(server_args), TargetFiles(args.model_path, args.revision)
    check_fit(config, target.hf_text_config, target.model_path)
    check_shards(config, args.tp_size)
    config = fit_to(files, config, tensors).config
    shape = resolve_shape(
        width=args.speculative_num_draft_tokens,
        depth=args.speculative_num_steps,
        fanout=args.speculative_eagle_topk,
        slots=config.num_slots,
        topk=config.topk,
    )
    _declare(
        server_args,
        speculative_draft_model_path=str(staging.stage(source, config, files, target.dtype)),
        # The draft's tensors arrive dense, however the target's are stored.
        speculative_draft_model_quantization=None,
        speculative_draft_load_format="safetensors",
    )
    if needs_hooks(target, config.target_layer_ids):  # These graphs would not run them.
        _declare(server_args, disable_prefill_cuda_graph=True)
    if args.enable_memory_saver:  # Weight updates restore only the target after a release.
        _declare(server_args, enable_draft_weights_cpu_backup=True)
    _declare_shape(server_args, shape)


def finish(server_args: Any) -> None:
    """What depends on the attention backend, now that SGLang has chosen it."""
    args = resolving_view(server_args)
    check_launch(args)
    _declare_shape(server_args, shape_of(args))
    modes_of(server_args, shape_of(resolving_view(server_args)))  # Refuse a bad variable now.
    if args.max_running_requests is None:
        _declare(server_args, max_running_requests=_MAX_RUNNING_REQUESTS)

    wanted = args.speculative_draft_attention_backend
    _resolve_dflash_draft_attention_backend(server_args)
    sinks = staging.settings(args.speculative_draft_model_path).attention_sinks
    if sinks and args.speculative_draft_attention_backend == "flashinfer":
        _declare(server_args, speculative_draft_attention_backend="triton")
        if wanted == "flashinfer":
            logger.warning("FlashInfer lacks the drafter's attention sinks; it drafts on Triton.")


def shape_of(args: Any) -> DraftShape:
    return DraftShape(
        args.speculative_num_draft_tokens, args.speculative_num_steps, args.speculative_eagle_topk
    )


def modes_of(server_args: Any, shape: DraftShape) -> list[Mode]:
    """`server_args` itself keeps the flags as they were given."""
    is_given = server_args.speculative_num_draft_tokens is not None
    is_fixed = is_given or server_args.enable_deterministic_inference
    return shape.modes(is_fixed, Switches.read().sampled_chain)


def _drafter_source(args: Any) -> Path:
    if args.speculative_draft_model_path is not None:
        return locate(args.speculative_draft_model_path, args.speculative_draft_model_revision)
    if (folder := bundled_drafter(args.model_path)) is None:
        raise LiLiCorrError(
            f"{ALGORITHM} has no bundled drafter for {args.model_path}. Name one with "
            "--speculative-draft-model-path; `lilicorr train` makes one."
        )
    return folder


def _declare_shape(server_args: Any, shape: DraftShape) -> None:
    args = resolving_view(server_args)
    prefill, decode = attention_backends_of(args)
    backend = decode if args.speculative_attention_mode == "decode" else prefill
    if shape.is_tree and (reason := why_no_tree(model_config_of(server_args), backend)):
        shape = shape.as_chain()
        logger.warning(
            "%s verifies a chain of %d tokens, not a tree, because %s.",
            ALGORITHM,
            shape.width,
            reason,
        )
    _declare(
        server_args,
        speculative_num_draft_tokens=shape.width,
        speculative_num_steps=shape.depth,
        speculative_eagle_topk=shape.fanout,
    )


def _declare(server_args: Any, **fields: Any) -> None:
    declare_resolution(server_args, "sglang-lilicorr", **fields)
