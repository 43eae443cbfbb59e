"""SGLang draws the token after a prompt. No request may keep it from drawing the others'."""

from functools import partial

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.host.compat.installed import sampling
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import record_processor_error
from sglang_lilicorr.host.sampling import seeds
from sglang_lilicorr.speculative.sampling import penalties, processors
from sglang_lilicorr.speculative.sampling.dead_ends import clear


def prepare(batch: ScheduleBatch) -> SamplingBatchInfo:
    """SGLang drops this copy of its sampling state after the forward."""
    info = seeds.with_seeds(batch.sampling_info, batch.reqs, 1, spares_probs=True)
    info.lilicorr_processors = sampling.processors_of(batch.sampling_info)
    info.lilicorr_reqs, info.lilicorr_dead_ends = batch.reqs, None
    # SGLang's own penalties have not seen the answer of a retracted or a running request.
    if any(req.output_ids and penalties.is_affected(req) for req in batch.reqs):
        sampling.set_penalties(info, partial(penalties.apply_to_prefill, reqs=batch.reqs))
    batch.sampling_info = info
    return info


def finish(logits: Tensor, info: SamplingBatchInfo) -> None:
    """After SGLang's own penalties, masks and bias."""
    processors.apply(logits, info.lilicorr_processors, info.lilicorr_reqs, record_processor_error)
    if info.lilicorr_processors or info.grammars:
        info.lilicorr_dead_ends = clear(logits.unsqueeze(1), info.temperatures)


@patch(
    sampling.ADJUST_LOGITS,
    remove_when="A failed processor or a row without a token ends only its request.",
)
def _finish_the_logits(original: Original, *args: object, **kwargs: object) -> object:
    """A logit processor's error, or a row with no token left, would crash the scheduler."""
    result = original(*args, **kwargs)
    finish(*sampling.adjusted_logits(*args))
    return result
