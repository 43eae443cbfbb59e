"""Room in the KV pool for the slots that a request reserves past its last token.

SGLang admits requests without counting them. In a full pool it then retracts most of the batch at
every step and admits it again, and it aborts a lone request just short of its end.
"""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.schedule_policy import PrefillAdder
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.allocation_sizing import get_alloc_page_size, get_alloc_reserve_per_decode
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.patching import Original, patch


def spare_columns() -> int:
    """How far a request's reserved slots can reach past its tokens."""
    return get_alloc_reserve_per_decode() + get_alloc_page_size() - 1


@patch(
    "mem_cache.allocation_sizing.get_alloc_len_per_decode",
    remove_when="An algorithm can state the slots that a step takes.",
)
def _slots_a_step(_original: Original) -> int:
    """SGLang would count EAGLE's steps x top-k, though it allocates only the width."""
    return get_spec().speculative_num_draft_tokens


@patch(
    "managers.schedule_policy.PrefillAdder._get_running_request_total_token_offset",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_running_request(original: Original, adder: PrefillAdder, req: Req) -> float:
    """SGLang would admit others into the room that it needs for its reserve."""
    held = req.kv.kv_allocated_len - req.kv.kv_committed_len
    return original(adder, req) + max(0, spare_columns() - held)


@patch(
    "managers.schedule_policy.PrefillAdder._request_slot_reserve_for_req",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_new_request(
    original: Original, adder: PrefillAdder, req: Req, **kwargs: object
) -> int:
    """SGLang leaves out its reserve. One that would run alone always fits, and must not wait."""
    others = [*adder.can_run_list, *(adder.running_batch.reqs if adder.running_batch else ())]
    return original(adder, req, **kwargs) + spare_columns() * any(one is not req for one in others)


@patch(
    "managers.scheduler.Scheduler.init_req_max_new_tokens",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _end_before_the_pool_does(original: Original, scheduler: Scheduler, req: Req) -> None:
    """SGLang would abort a request that fills the pool, just short of its end."""
    original(scheduler, req)
    room = scheduler.max_total_num_tokens - len(req.origin_input_ids) - spare_columns()
    params = req.sampling_params
    params.max_new_tokens = min(params.max_new_tokens, max(1, room))
    params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)


@patch(
    "mem_cache.allocation_sizing.get_req_to_token_extra_context_len",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _widen_rows(original: Original) -> int:
    """At page size 1, a request near the context limit would write into the next one's row."""
    return max(original(), spare_columns())
