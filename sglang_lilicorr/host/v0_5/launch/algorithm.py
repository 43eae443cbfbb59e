"""LILICORR as SGLang's scheduler sees it: a member of the DFlash family with two widths."""

from functools import cache
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from sglang_lilicorr.host.compat import ALGORITHM


class LiLiCorrAlgorithm(CustomSpecAlgo):
    create_future_map = SpeculativeAlgorithm.create_future_map

    def is_dflash(self) -> bool:
        return True

    def is_dflash_family(self) -> bool:
        return True

    def supports_target_verify_for_draft(self) -> bool:
        return True

    def supports_prefill_shared_read_done(self) -> bool:
        return True

    def supports_grammar_overlap(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        """The block borrows the verify window's slots; branches get no pages of their own."""
        return False

    def need_topk(self) -> bool:
        return False

    def carries_draft_hidden_states(self) -> bool:
        return False

    def get_platform_worker_cls(self) -> None:
        """One worker serves on every platform."""

    def get_num_tokens_per_req_for_target_verify(
        self, num_draft_tokens: int, is_draft_worker: bool
    ) -> int:
        if not is_draft_worker:
            return num_draft_tokens
        spec = get_spec()
        return spec.speculative_num_steps + _seed_rows(spec.speculative_draft_model_path)


@cache
def _seed_rows(staged: str) -> int:
    from sglang_lilicorr.host.v0_5.launch import staging

    return 0 if staging.settings(staged).sample_from_anchor else 1


def register() -> None:
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=LiLiCorrAlgorithm)(
        _worker_class
    )
    # The first step precedes the choice of attention backend, and the second follows it.
    _before("handle_platform_defaults", "plan")
    _before("handle_speculative_decoding", "finish")


def _worker_class(_server_args: Any) -> type:
    from sglang_lilicorr.speculative.step import LiLiCorrWorker

    return LiLiCorrWorker


def _before(step: str, launch_function: str) -> None:
    @register_resolution_hook(step)
    def hook(server_args: Any, previous: Any) -> None:
        if (server_args.speculative_algorithm or "").upper() == ALGORITHM:
            getattr(launch, launch_function)(server_args)
        previous(server_args)
