"""The patches of a LILICORR scheduler that take another form in earlier versions."""

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.host.output import runs
from sglang_lilicorr.host.request_state import request_state_of
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.sampling import first_token


@patch(runs.PROCESSOR + "._settle_spec_v2_verify", remove_when=runs.ONE_AT_A_TIME)
def _settle(
    _original: Original,
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
    is_live: list[bool],
    whole: list[list[int]],
) -> None:
    """SGLang keeps whole runs."""
    whole[:] = runs.settle(processor, result, batch, is_live, whole)


@patch(runs.PROCESSOR + "._accept_grammar_tokens", remove_when=runs.ONE_AT_A_TIME)
def _advance_grammar(
    original: Original, processor: SchedulerBatchResultProcessor, req: Req, run: int | list[int]
) -> tuple[list[int], bool]:
    """SGLang would end a request at a grammar's error, even one that lies past its stop."""
    kept = runs.advance_grammar(
        req, run, lambda token: original(processor, req, token)[0], goes_on=False
    )
    return kept, request_state_of(req).failure is not None


@patch("sampling.sampling_pipeline._adjust_before_watermark", remove_when=first_token.REMOVE_WHEN)
def _finish_the_logits(
    original: Original, logits: Tensor, info: SamplingBatchInfo, **kwargs: object
) -> object:
    """SGLang would die of a processor's error or an empty row."""
    state = original(logits, info, **kwargs)
    first_token.finish(logits, info)
    return state


@patch(
    "mem_cache.allocation_sizing.get_decode_ahead",
    remove_when="An algorithm can state the slots that a step takes.",
)
def _slots_for_two_steps(_original: Original) -> int:
    """SGLang would reserve EAGLE's steps x top-k, where a step takes only the width."""
    return 2 * get_spec().speculative_num_draft_tokens
