"""These patches leave room in the KV pool for the slots that a request reserves for drafts.

SGLang admits requests without counting those slots. In a full pool it then retracts most of the
batch at every step, and admits it again.
"""

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.host.compat.installed import names, pools
from sglang_lilicorr.host.patching import Original, patch


@patch(
    names.PREFILL_ADDER + "._get_running_request_total_token_offset",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_running_request(original: Original, adder: names.PrefillAdder, req: Req) -> float:
    """SGLang would admit other requests into the room that a running one needs for its drafts."""
    already_reserved = req.kv.kv_allocated_len - req.kv.kv_committed_len
    return original(adder, req) + max(0, pools.spare_columns() - already_reserved)


@patch(
    names.PREFILL_ADDER + "._request_slot_reserve_for_req",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _charge_a_new_request(
    original: Original, adder: names.PrefillAdder, req: Req, **kwargs: object
) -> int:
    """SGLang does not count the slots that a new request will reserve for its drafts."""
    admitted = [*adder.can_run_list, *(adder.running_batch.reqs if adder.running_batch else ())]
    # A request that would run alone always fits, thanks to `capacity`, and must not be held back.
    runs_alone = all(other is req for other in admitted)
    return original(adder, req, **kwargs) + (0 if runs_alone else pools.spare_columns())
