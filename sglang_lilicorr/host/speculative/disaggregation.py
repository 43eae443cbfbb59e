"""Supports prefill/decode disaggregation.

SGLang sends a request's KV from the prefill server to the decode server. The drafter there also
needs the request's last hidden state, which we send along, and its tokens and noise, which the
decode server writes when the request arrives.
"""

from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.managers import scheduler as managers
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_disagg
from sglang.srt.speculative.dflash_disaggregation import build_dflash_disagg_draft_input

from sglang_lilicorr.host.compat.installed import scheduling
from sglang_lilicorr.host.output.runs import discard_dead_ends
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import request_state_of
from sglang_lilicorr.host.sampling import seeds
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.speculative.state import DraftState


def keep_last_hidden(batch: ScheduleBatch, state: DraftState) -> None:
    """Copy each request's last hidden state to the host, to be sent with its KV.

    The copy does not block. It is complete by the time the scheduler reads the prefill's result.
    """
    rows = state.last_hidden(batch.req_pool_indices).to("cpu", non_blocking=True)
    for req_state, row in zip(map(request_state_of, batch.reqs), rows, strict=True):
        req_state.last_hidden = row


@patch(
    "disaggregation.utils.MetadataBuffers.set_buf",
    remove_when="SGLang sends a hidden state for any algorithm that carries one.",
)
def _send_last_hidden(
    original: Original, buffers: MetadataBuffers, req: Req, **kwargs: object
) -> None:
    """SGLang sends a hidden state to the decode server only for EAGLE, and our head needs one."""
    original(buffers, req, **kwargs)
    if (last_hidden := request_state_of(req).last_hidden) is not None:
        buffers.output_hidden_states[req.metadata_buffer_index].copy_(last_hidden)


@patch(
    "disaggregation.prefill.SchedulerDisaggregationPrefillMixin"
    ".process_batch_result_disagg_prefill",
    remove_when="SGLang ends a request that has no token left.",
)
def _settle_prefill(
    original: Original, scheduler: object, batch: ScheduleBatch, result: GenerationBatchResult
) -> None:
    """A prefill server has its own handler of results, which must end dead-end requests too."""
    discard_dead_ends(batch, result)
    original(scheduler, batch, result)


@patch(
    "managers.scheduler.Scheduler.update_running_batch",
    remove_when="SGLang saves a retracted request's recurrent state with the tokens that it read.",
)
def _read_before_retracting(
    original: Original, scheduler: managers.Scheduler, batch: ScheduleBatch
) -> object:
    """A decode server would save a retracted request's recurrent state one step too far ahead.

    Under overlap scheduling, that state already includes a step whose tokens the retraction drops.
    So when a retraction is coming, we have the scheduler read that step's result first.
    """
    is_decoding = get_disagg().disaggregation_mode == "decode"
    if (
        is_decoding
        and scheduling.has_unread_step(scheduler)
        and any(req.kv.holds_mamba for req in batch.reqs)
    ):
        # SGLang's test mode retracts at intervals, however much memory is free.
        is_forced = (
            managers.TEST_RETRACT and scheduler.forward_ct % managers.TEST_RETRACT_INTERVAL == 0
        )
        batch.filter_batch()
        if batch.reqs and (is_forced or not batch.check_decode_mem()):
            scheduling.read_step(scheduler)
            scheduler.last_batch = None
    return original(scheduler, batch)


def draft_input_of(batch: ScheduleBatch, *args: object) -> object:
    """Mark new or retracted requests as they join the running batch, and build its draft input."""
    for req_state in map(request_state_of, batch.reqs):
        req_state.has_arrived = True
    return build_dflash_disagg_draft_input(batch, *args)


def adopt_arrivals(batch: ScheduleBatch, state: DraftState, has_head: bool) -> None:
    """Write the drafter's state for the requests that `draft_input_of` has marked."""
    if not (reqs := [req for req in batch.reqs if request_state_of(req).has_arrived]):
        return
    for req in reqs:
        req_state = request_state_of(req)
        req_state.has_arrived = False
        state.adopt(req, req.kv.kv_committed_len, req.hidden_states_tensor if has_head else None)
    rows = upload([req.kv.req_pool_idx for req in reqs], batch.device)
    state.write_noise(rows, [seeds.noise_of(req) for req in reqs])
