"""Room in the KV pool for the slots that a request reserves past its last token.

SGLang admits requests without counting them. In a full pool it then retracts most of the batch at
every step and admits it again, and it aborts a lone request just short of its end.
"""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler

from sglang_lilicorr.host.installed import names, pools
from sglang_lilicorr.host.patching import Original, patch


@patch(
    names.PREFILL_ADDER + "._get_running_request_total_token_offset",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_running_request(original: Original, adder: names.PrefillAdder, req: Req) -> float:
    """SGLang would admit others into the room that it needs for its reserve."""
    held = req.kv.kv_allocated_len - req.kv.kv_committed_len
    return original(adder, req) + max(0, pools.spare_columns() - held)


@patch(
    names.PREFILL_ADDER + "._request_slot_reserve_for_req",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_new_request(
    original: Original, adder: names.PrefillAdder, req: Req, **kwargs: object
) -> int:
    """SGLang leaves out its reserve. One that would run alone always fits, and must not wait."""
    others = [*adder.can_run_list, *(adder.running_batch.reqs if adder.running_batch else ())]
    return original(adder, req, **kwargs) + pools.spare_columns() * any(
        one is not req for one in others
    )


@patch(
    "managers.scheduler.Scheduler.init_req_max_new_tokens",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _end_before_the_pool_does(original: Original, scheduler: Scheduler, req: Req) -> None:
    """SGLang would abort a request that fills the pool, just short of its end."""
    original(scheduler, req)
    room = scheduler.max_total_num_tokens - len(req.origin_input_ids) - pools.spare_columns()
    params = req.sampling_params
    params.max_new_tokens = min(params.max_new_tokens, max(1, room))
    params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)
