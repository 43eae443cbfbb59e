"""Room in the KV pool for the slots that a request reserves past its last token.

SGLang admits requests without counting them. In a full pool it then retracts most of the batch at
every step and admits it again, and it aborts a lone request just short of its end.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.allocation_sizing import get_alloc_page_size, get_alloc_reserve_per_decode
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.patching import Hooks, instead

Original = Callable[..., Any]


def spare_columns() -> int:
    """How far a request's reserved slots can reach past its tokens."""
    return get_alloc_reserve_per_decode() + get_alloc_page_size() - 1


def _slots_a_step() -> int:
    """SGLang would count EAGLE's steps x top-k, though it allocates only the width."""
    return get_spec().speculative_num_draft_tokens


def _charge_a_running_request(original: Original, adder: Any, req: Any) -> float:
    held = req.kv.kv_allocated_len - req.kv.kv_committed_len
    return original(adder, req) + max(0, spare_columns() - held)


def _charge_a_new_request(original: Original, adder: Any, req: Any, **kwargs: Any) -> int:
    """One that would run alone always fits, and must not wait for room."""
    others = [*adder.can_run_list, *(adder.running_batch.reqs if adder.running_batch else ())]
    return original(adder, req, **kwargs) + spare_columns() * any(one is not req for one in others)


def _end_before_the_pool_does(original: Original, scheduler: Any, req: Any) -> None:
    original(scheduler, req)
    room = scheduler.max_total_num_tokens - len(req.origin_input_ids) - spare_columns()
    params = req.sampling_params
    params.max_new_tokens = min(params.max_new_tokens, max(1, room))
    params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)


_ADDER = "sglang.srt.managers.schedule_policy.PrefillAdder."
HOOKS: Hooks = {
    "sglang.srt.mem_cache.allocation_sizing.get_alloc_len_per_decode": instead(_slots_a_step),
    _ADDER + "_get_running_request_total_token_offset": _charge_a_running_request,
    _ADDER + "_request_slot_reserve_for_req": _charge_a_new_request,
    "sglang.srt.managers.scheduler.Scheduler.init_req_max_new_tokens": _end_before_the_pool_does,
}
