"""Only this version needs these patches of a LILICORR scheduler."""

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_spec
from sglang.srt.session.session_controller import Session

from sglang_lilicorr.host.compat.v0_5.pools import spare_columns
from sglang_lilicorr.host.patching import Original, patch


@patch(
    "mem_cache.allocation_sizing.get_alloc_len_per_decode",
    remove_when="An algorithm can state the slots that a step takes.",
)
def _slots_a_step(_original: Original) -> int:
    """SGLang would count EAGLE's steps x top-k slots for a step, though it allocates the width."""
    return get_spec().speculative_num_draft_tokens


@patch(
    "mem_cache.allocation_sizing.get_req_to_token_extra_context_len",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _widen_rows(original: Original) -> int:
    """At page size 1, a request near the context limit would write past its row of the slot table,
    into the next request's.
    """
    return max(original(), spare_columns())


@patch(
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner._forward_is_dp_local",
    remove_when="SGLang asks the draft model, not the algorithm.",
)
def _draft_without_the_others(_original: Original, runner: ModelRunner) -> bool:
    """Under DP attention, SGLang would size the drafter's graph by the other groups' batches."""
    return runner.is_draft_worker


@patch("session.session_controller.Session.create_req", remove_when="SGLang iterates over a copy.")
def _replace_every_turn(
    original: Original,
    session: Session,
    req: TokenizedGenerateReqInput,
    *args: object,
    **kwargs: object,
) -> Req:
    """For `replace` without a `rid`, SGLang deletes from the dictionary that it iterates over."""
    if req.session_params.replace and req.session_params.rid is None and not session.streaming:
        for node in session.req_nodes.values():
            node.abort()
        session.req_nodes.clear()
    return original(session, req, *args, **kwargs)
