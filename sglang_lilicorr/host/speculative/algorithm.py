"""LILICORR as SGLang's scheduler sees it: a member of the DFlash family with two widths."""

from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from sglang_lilicorr.host.compat.versions import ALGORITHM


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

    # Their later names.
    uses_block_verify, supports_sampling_barrier = is_dflash_family, supports_grammar_overlap

    def supports_decode_radix_cache(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        """The block borrows the verify's slots; branches get no pages of their own."""
        return False

    def need_topk(self) -> bool:
        return False

    def supports_mixed_chunk(self) -> bool:
        return True

    def carries_draft_hidden_states(self) -> bool:
        """From a prefill server to a decode server. Only LiLiCorr's head reads one."""
        from sglang_lilicorr.host.launch.config import process_config

        return process_config().drafter.head is not None

    def build_disagg_draft_input(self, *args: object) -> object:
        from sglang_lilicorr.host.speculative.disaggregation import draft_input_of

        return draft_input_of(*args)

    def get_platform_worker_cls(self) -> None:
        """One worker serves on every platform."""

    def get_num_tokens_per_req_for_target_verify(
        self, num_draft_tokens: int, is_draft_worker: bool
    ) -> int:
        if not is_draft_worker:
            return num_draft_tokens
        from sglang_lilicorr.host.launch.config import process_config

        return process_config().draft_tokens


def register() -> None:
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=LiLiCorrAlgorithm)(
        _worker_class
    )


def _worker_class(_server_args: ServerArgs) -> type:
    from sglang_lilicorr.host.speculative.worker import LiLiCorrWorker

    return LiLiCorrWorker
