"""Lets an answer fill the context or the KV pool, although its last block reaches past the end.

That block is unmasked whole, and its tokens past the end are dropped. So the worker gets a context
and a pool with room for one more block, which the limits on a request's length do not count.
"""

from sglang.srt.dllm.config import DllmConfig
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_model, get_schedule, get_server_args

from sglang_lilicorr.host.compat.installed import names, pools
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.scheduler import capacity

_LAST_BLOCK = "SGLang lets an answer's last block reach past the context."


def _spare_slots(block_size: int) -> int:
    """Return the slots that a request's tokens must leave free in the pool.

    That is one block, and the two pages that SGLang may withhold from a request. With the prefix
    cache on, a page is as large as a block.
    """
    return block_size + 2 * get_schedule().page_size


@patch("managers.tp_worker.TpModelWorker.alloc_memory_pool", remove_when=_LAST_BLOCK)
def _lengthen_the_context(
    original: Original, worker: TpModelWorker, *args: object, **kwargs: object
) -> None:
    """An answer's last block may reach past the context, so we lengthen the context by a block.

    SGLang sizes the slot table, the attention backend's buffers and the rotary cache by it.
    """
    runner = worker.model_runner
    runner.model_config.context_len += worker.dllm_algorithm.block_size
    with get_model().override(context_length=runner.model_config.context_len):
        names.reserve_rope_cache_for_long_sequences(runner.model, runner.model_config)
    original(worker, *args, **kwargs)


@patch(capacity.POOL_SIZE, remove_when=capacity.COUNTS_SPARE_SLOTS)
def _add_slots_for_a_block(
    original: Original, configurator: KVCacheConfigurator, available: int
) -> int:
    """A request that fills the KV pool would have no slots left for its last block."""
    block_size = DllmConfig.from_server_args(get_server_args()).block_size
    lost_to_rounding = get_schedule().page_size - 1
    spare = _spare_slots(block_size) + lost_to_rounding
    return capacity.size_with(spare, original, configurator, available)


@patch(capacity.LIMITS, remove_when=_LAST_BLOCK)
def _allow_all_that_fits(original: Original, worker: TpModelWorker) -> tuple[object, ...]:
    """SGLang's limit on a diffusion prompt is a block shorter than in plain decoding.

    Its limits would also count the extra room that we have added for a last block.
    """
    runner = worker.model_runner
    block_size = worker.dllm_algorithm.block_size
    context = runner.model_config.context_len
    pool = runner.effective_logical_max_total_num_tokens
    usable = min(context - block_size, pool - _spare_slots(block_size))
    # SGLang has derived both limits from `min(context, pool)`, so we shift them to `usable`.
    shift = usable - min(context, pool)
    return capacity.shift_limits(
        original(worker), whole=shift + pools.UNUSED_CONTEXT, prompt=shift + block_size
    )
