"""The patches of a LILICORR scheduler that 1.0 needs in another form, or not at all."""

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.session.session_controller import Session

from sglang_lilicorr.host.compat.v0_5.pools import spare_columns
from sglang_lilicorr.host.output import runs
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.sampling import first_token


@patch(runs.PROCESSOR + "._resolve_spec_v2_tokens", remove_when=runs.ONE_AT_A_TIME)
def _settle(
    _original: Original,
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
) -> list[list[int]]:
    """SGLang keeps whole runs."""
    processor.advance_grammar_fsm(result, batch)
    rows = result.next_token_ids.view(len(batch.reqs), -1).tolist()
    whole = [
        rows[row][:length] if req.grammar is None else result.grammar_retained_tokens[row]
        for row, (req, length) in enumerate(
            zip(batch.reqs, result.accept_lens.tolist(), strict=True)
        )
    ]
    is_live = [not (req.finished() or req.is_retracted) for req in batch.reqs]
    return runs.settle(processor, result, batch, is_live, whole)


@patch(runs.PROCESSOR + "._accept_grammar_tokens", remove_when=runs.ONE_AT_A_TIME)
def _advance_grammar(
    original: Original, processor: SchedulerBatchResultProcessor, req: Req, run: int | list[int]
) -> list[int]:
    """Under `ignore_eos`, plain decoding adds one token after a grammar's end."""
    return runs.advance_grammar(
        req, run, lambda token: original(processor, req, token), goes_on=True
    )


@patch(
    "model_executor.model_runner.ModelRunner._preprocess_logits",
    remove_when=first_token.REMOVE_WHEN,
)
def _finish_the_logits(
    original: Original,
    runner: ModelRunner,
    output: LogitsProcessorOutput,
    info: SamplingBatchInfo,
    **kwargs: object,
) -> object:
    """SGLang would die of a processor's error or an empty row."""
    state = original(runner, output, info, **kwargs)
    first_token.finish(output.next_token_logits, info)
    return state


@patch(
    "mem_cache.allocation_sizing.get_alloc_len_per_decode",
    remove_when="An algorithm can state the slots that a step takes.",
)
def _slots_a_step(_original: Original) -> int:
    """SGLang would count EAGLE's steps x top-k, though it allocates only the width."""
    return get_spec().speculative_num_draft_tokens


@patch(
    "mem_cache.allocation_sizing.get_req_to_token_extra_context_len",
    remove_when="SGLang counts the slots that a request reserves.",
)
def _widen_rows(original: Original) -> int:
    """At page size 1, a request near the context limit would write into the next one's row."""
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
