"""What every launch of one of our algorithms does, speculative or diffusion."""

from collections.abc import Callable

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.host.compat.installed import flags
from sglang_lilicorr.host.compat.versions import is_ours

Step = Callable[[ServerArgs], None]


def register() -> None:
    register_resolution_hook(flags.FIRST_STEP)(_first)
    register_resolution_hook("handle_model_source_paths")(_model_source)
    register_resolution_hook("handle_other_validations")(_last)


def _first(server_args: ServerArgs, previous: Step) -> None:
    """An absurd value is refused before anything is downloaded or sized by it."""
    args = resolving_view(server_args)
    if is_ours(args.speculative_algorithm, args.dllm_algorithm):
        from sglang_lilicorr.host.launch.refusals import check_first

        check_first(args)
    previous(server_args)


def _model_source(server_args: ServerArgs, previous: Step) -> None:
    previous(server_args)
    args = resolving_view(server_args)
    if is_ours(args.speculative_algorithm, args.dllm_algorithm):
        from sglang_lilicorr.host.launch.hub_paths import declare_folders

        declare_folders(server_args)


def _last(server_args: ServerArgs, previous: Step) -> None:
    previous(server_args)
    args = resolving_view(server_args)
    if is_ours(args.speculative_algorithm, args.dllm_algorithm):
        from sglang_lilicorr.host.frontend import admission

        admission.install()
        if args.tokenizer_worker_num > 1:
            admission.install_in_workers()
