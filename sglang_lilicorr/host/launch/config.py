"""The one frozen configuration of a process, from the resolved launch and our variables."""

from functools import cache

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_server_args
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr import envs
from sglang_lilicorr.host.launch import staging
from sglang_lilicorr.host.launch.targets import layer_kind, token_alignment
from sglang_lilicorr.speculative.config import RecordingConfig, SpeculativeConfig
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.width.candidates import candidate_widths, splits_evenly

_KV_STORES = "enable_hierarchical_cache", "enable_unified_cache_external_linker", "enable_flexkv"


@cache
def process_config() -> SpeculativeConfig:
    """For the parts that SGLang builds or calls itself, and so cannot be handed it."""
    return config_of(get_server_args())


def graph_sizes(server_args: ServerArgs) -> list[int]:
    graphs = resolving_view(server_args).cuda_graph_config.decode
    return [] if graphs.backend == Backend.DISABLED else graphs.bs


def has_kv_store(args: ServerArgs) -> bool:
    return any(getattr(args, name) for name in _KV_STORES)


def config_of(server_args: ServerArgs) -> SpeculativeConfig:
    """`server_args` itself keeps the flags as they were given."""
    args = resolving_view(server_args)
    target = model_config_of(server_args)
    lookup = envs.LOOKUP.get()
    calibrate = envs.CALIBRATE.get()
    shortlist = envs.SHORTLIST.get()
    shape = DraftShape(
        args.speculative_num_draft_tokens, args.speculative_num_steps, args.speculative_eagle_topk
    )
    is_given = server_args.speculative_num_draft_tokens is not None
    is_plain_chain = server_args.speculative_eagle_topk == 1
    is_fixed = (is_given or is_plain_chain) and not server_args.speculative_adaptive
    is_fixed = is_fixed or server_args.enable_deterministic_inference
    # Only a GPU's step has a knee, just below which a width pays for its graphs.
    narrower = candidate_widths(shape.width, in_between=args.device == "cuda")[:-1]
    if is_fixed or args.disaggregation_mode == "prefill":
        narrower = ()
    command = f"lilicorr check --model-path {server_args.model_path}"
    if drafter := server_args.speculative_draft_model_path:
        command += f" --draft-model-path {drafter}"
    return SpeculativeConfig(
        drafter=staging.settings(args.speculative_draft_model_path),
        layer_kind=layer_kind(server_args),
        shape=shape,
        widths=(
            *(one for one in narrower if splits_evenly(one, token_alignment(args))),
            shape.width,
        ),
        window=server_args.speculative_draft_window_size,
        shares_kv=args.disaggregation_mode != "null" or has_kv_store(args),
        uses_head=envs.HEAD.get() is not False,
        uses_lookup=not is_plain_chain if lookup is None else lookup,
        # These two learn from other requests, and at a fixed width a request's drafts must not.
        calibrates=not is_fixed if calibrate is None else calibrate,
        uses_shortlist=False if is_fixed and shortlist is None else shortlist,
        uses_mrope=target.model_is_mrope,
        log_interval=args.decode_log_interval,
        check_command=command,
        recording=_recording_config(writers=args.dp_size * (args.attn_dp_size or 1)),
    )


def _recording_config(writers: int) -> RecordingConfig | None:
    folder = envs.RECORD.get()
    return None if folder is None else RecordingConfig(folder, envs.RECORD_GB.get(), writers)
