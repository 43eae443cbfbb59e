"""Room in the KV pool for the slots that a request reserves past its last token.

SGLang admits requests without counting them. In a full pool it then retracts most of the batch at
every step and admits it again.
"""

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.host.compat.installed import names, pools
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
