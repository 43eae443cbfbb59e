"""Makes SGLang draw the token after a prompt by the same rules as a decode step.

The token uses the request's seed and penalties. A logit processor that fails, or a row in which no
token is left, ends only its own request, where in SGLang it would end the server.
"""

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
    """Give the batch a copy of its sampling state that carries our seeds, and return that copy.

    The copy has no logit processors, since `finish` runs them. SGLang drops it after the forward.
    """
    info = seeds.with_seeds(batch.sampling_info, batch.reqs, width=1, keep_probs=True)
    info.lilicorr_processors = sampling.processors_of(batch.sampling_info)
    info.lilicorr_reqs = batch.reqs
    info.lilicorr_dead_ends = None
    # SGLang's own penalties have not seen the answer of a retracted or a running request.
    if any(req.output_ids and penalties.is_affected(req) for req in batch.reqs):
        sampling.set_penalties(info, partial(penalties.apply_to_prefill, reqs=batch.reqs))
    batch.sampling_info = info
    return info


def finish(logits: Tensor, info: SamplingBatchInfo) -> None:
    """Run the logit processors and find dead ends, after SGLang's penalties, masks and bias."""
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
    finish(*sampling.adjusted_logits(*args))  # type: ignore[arg-type]
    return result
