"""This module puts the drafter's KV in SGLang's ring, so the main pool needs no room for it."""

import logging

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.arg_groups.speculative_hook import _resolve_dflash_draft_kv_ring
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_schedule, get_spec
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.dflash_draft_ring import (
    DFlashDraftKVRing,
    draft_kv_ring_paged_rows_per_req,
)
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.ring import Ring
from sglang_lilicorr.host.selection import PORTABLE_BACKEND
from sglang_lilicorr.speculative.config import SpeculativeConfig

logger = logging.getLogger(__name__)

SIZING_FUNCTIONS: tuple[str, ...] = (
    "speculative.dflash_draft_ring.draft_kv_ring_rows_per_req_from_config",
)
"""SGLang's memory plan asks these for the ring's slots per request."""


def resolve(server_args: ServerArgs, config: SpeculativeConfig, has_kv_store: bool) -> None:
    """Turn the ring on where stock DFLASH would. The CPU platform has one only on request."""
    args = resolving_view(server_args)
    switch = envs.SGLANG_ENABLE_DFLASH_DRAFT_KV_RING
    is_asked = switch.is_set() and switch.get()
    if reason := _why_no_ring(config, has_kv_store):
        if is_asked:
            raise LiLiCorrError(f"{switch.name} is 1, but {reason}. Unset it.")
    elif args.speculative_draft_attention_backend == PORTABLE_BACKEND:
        declare_resolution(
            server_args, "sglang-lilicorr", speculative_dflash_draft_kv_ring=is_asked
        )
    else:
        _resolve_dflash_draft_kv_ring(server_args)


def _why_no_ring(config: SpeculativeConfig, has_kv_store: bool) -> str | None:
    if len(config.drafter.sliding_layers) < config.drafter.num_hidden_layers:
        return "the drafter has layers without a window"
    if config.window:
        return "--speculative-draft-window-size is given"
    if has_kv_store:
        return "KV that leaves for host memory needs the target's slots"
    return None


def is_on() -> bool:
    return bool(get_spec().speculative_dflash_draft_kv_ring)


class _Ring(DFlashDraftKVRing):
    """This is SGLang's ring, with the one method that the `Ring` protocol adds."""

    def for_prompts(self, batch: ScheduleBatch, positions: Tensor, counts: Tensor) -> Tensor:
        self.record_floors(batch.reqs, batch.prefix_lens, batch.req_to_token_pool.req_generation)
        return self.extend_locs(
            req_pool_indices=batch.req_pool_indices,
            positions=positions,
            extend_lens=counts,
            seq_ends=batch.seq_lens,
        )


def build(draft: ModelRunner, config: SpeculativeConfig, rows: int) -> Ring | None:
    """Build the ring for a slot table of `rows` rows, if this launch has one."""
    if not is_on():
        return None
    logger.info(
        "LILICORR keeps a ring of %d draft slots for each request.", slots_per_request(config)
    )
    return _Ring(
        rows_per_req=slots_per_request(config),
        req_to_token_rows=rows,
        window_left=_window_of(config),
        pool=draft.token_to_kv_pool,
        page_size=get_schedule().page_size,
        device=draft.device,
        dcp_size=1,
        dcp_rank=0,
    )


def _window_of(config: SpeculativeConfig) -> int:
    """Count the earlier tokens that a token of the drafter sees."""
    assert config.drafter.sliding_window is not None
    return config.drafter.sliding_window - 1


def slots_per_request(config: SpeculativeConfig) -> int:
    """Count the slots in a request's ring, which holds its window and one step's new tokens."""
    return draft_kv_ring_paged_rows_per_req(
        window_left=_window_of(config),
        block_size=max(config.shape.width, config.draft_tokens),
        page_size=get_schedule().page_size,
    )
