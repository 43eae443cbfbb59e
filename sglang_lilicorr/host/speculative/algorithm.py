"""This module registers LILICORR as one of SGLang's speculative algorithms.

Every SGLang process imports it, so it imports the rest of the package only once we are selected.
"""

from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from sglang_lilicorr.host.selection import ALGORITHM


class LiLiCorrAlgorithm(CustomSpecAlgo):
    """This answers SGLang's questions about LILICORR, mostly as a member of the DFlash family.

    Unlike DFLASH, its verify and its draft forward have different numbers of tokens.
    """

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

    # SGLang 1.0.1 asks the same two questions under these names.
    uses_block_verify = is_dflash_family
    supports_sampling_barrier = supports_grammar_overlap

    def supports_decode_radix_cache(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        """The draft block borrows the verify's slots, so SGLang must allocate none for branches."""
        return False

    def need_topk(self) -> bool:
        return False

    def supports_mixed_chunk(self) -> bool:
        return True

    def carries_draft_hidden_states(self) -> bool:
        """A prefill server sends a decode server a hidden state only if a head will read it."""
        from sglang_lilicorr.host.launch.config import process_config

        return process_config().drafter.head is not None

    def build_disagg_draft_input(self, *args: object) -> object:
        from sglang_lilicorr.host.speculative.disaggregation import draft_input_of

        return draft_input_of(*args)

    def get_platform_worker_cls(self) -> None:
        """No platform has a worker of its own, since the same one serves on all of them."""

    def get_num_tokens_per_req_for_target_verify(
        self, num_draft_tokens: int, is_draft_worker: bool
    ) -> int:
        if not is_draft_worker:
            return num_draft_tokens
        from sglang_lilicorr.host.launch.config import process_config

        return process_config().draft_tokens


def register() -> None:
    """Make LILICORR a valid value of --speculative-algorithm."""
    register_worker = SpeculativeAlgorithm.register(
        ALGORITHM, supports_overlap=True, spec_class=LiLiCorrAlgorithm
    )
    register_worker(_worker_class)


def _worker_class(_server_args: ServerArgs) -> type:
    from sglang_lilicorr.host.speculative.worker import LiLiCorrWorker

    return LiLiCorrWorker
