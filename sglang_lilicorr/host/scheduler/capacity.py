"""These patches enlarge the KV pool by the slots that lie past a request's last token.

A tree, or the rest of a diffusion block, needs slots for tokens that are never returned. With those
on top of --max-total-tokens, every request that fits in plain decoding fits here too.
"""

import math

from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_schedule

from sglang_lilicorr.host.compat.installed import pools
from sglang_lilicorr.host.patching import Original, patch

# `diffusion.capacity` patches the same two places.
POOL_SIZE = "mem_cache.kv_cache_configurator.KVCacheConfigurator._apply_token_constraints"
LIMITS = "managers.tp_worker.TpModelWorker.get_worker_info"
COUNTS_SPARE_SLOTS = "SGLang counts the slots that a request holds past its last token."


def size_with(
    spare: int, original: Original, configurator: KVCacheConfigurator, available: int
) -> int:
    """Return the pool's size if --max-total-tokens were larger by `spare`.

    `available` is the number of tokens for which there is memory.
    """
    asked = get_schedule().max_total_tokens
    with get_schedule().override(max_total_tokens=asked and asked + spare):
        return original(configurator, available)


def shift_limits(info: tuple[object, ...], whole: int, prompt: int) -> tuple[object, ...]:
    """Add `whole` to a worker's limit on a request's length, and `prompt` to that on a prompt's.

    `info` is the result of `get_worker_info`. Either shift may be negative.
    """
    max_req_len, max_req_input_len = info[4:6]
    assert isinstance(max_req_len, int) and isinstance(max_req_input_len, int)
    return *info[:4], max_req_len + whole, max_req_input_len + prompt, *info[6:]


def _slots_for_trees(has_window_pool: bool) -> int:
    """Count the spare slots, in whole pages.

    A pool for sliding windows is sized as a share of the main pool, and needs as many spare slots.
    """
    page = get_schedule().page_size
    pages = math.ceil(pools.spare_columns() / page)
    share = get_schedule().swa_full_tokens_ratio if has_window_pool else 1
    return math.ceil(pages / share) * page


@patch(POOL_SIZE, remove_when=COUNTS_SPARE_SLOTS)
def _add_slots_for_trees(
    original: Original, configurator: KVCacheConfigurator, available: int
) -> int:
    """A request that fills the pool would have no slots left for its tree."""
    spare = _slots_for_trees(configurator.is_hybrid_swa)
    return size_with(spare, original, configurator, available)


@patch(LIMITS, remove_when=COUNTS_SPARE_SLOTS)
def _keep_slots_for_trees(original: Original, worker: TpModelWorker) -> tuple[object, ...]:
    """SGLang would let a request's tokens fill the spare slots, and abort it short of its end."""
    runner = worker.model_runner
    context = runner.model_config.context_len
    pool = runner.effective_logical_max_total_num_tokens
    usable = pool - _slots_for_trees(runner.is_hybrid_swa)
    # SGLang derives both limits from the smaller of the context and the pool.
    shift = min(context, usable) - min(context, pool)
    return shift_limits(original(worker), whole=shift, prompt=shift)
