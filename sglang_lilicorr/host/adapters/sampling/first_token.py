"""SGLang draws the token after a prompt. No request may keep it from drawing the others'."""

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.host.adapters.output.notes import note_failure
from sglang_lilicorr.host.adapters.sampling import dead_ends, seeds
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.speculative.sampling import penalties, processors
from sglang_lilicorr.speculative.sampling.dead_ends import clear


def prepare(batch: ScheduleBatch) -> None:
    """SGLang drops this copy of its sampling state after the forward."""
    info = seeds.with_seeds(batch.sampling_info, batch.reqs, 1, spares_probs=True)
    info.lilicorr_reqs = batch.reqs
    if any(req.output_ids and penalties.is_affected(req) for req in batch.reqs):
        info.acc_additive_penalties = info.acc_scaling_penalties = None
        info.penalizer_orchestrator = _Resumed(batch.reqs)
    batch.sampling_info = info


class _Resumed:
    """In place of SGLang's penalties, which have forgotten a retracted request's answer."""

    is_required = True

    def __init__(self, reqs: list[Req]) -> None:
        self._reqs = reqs

    def apply(self, logits: Tensor) -> None:
        penalties.apply_to_prefill(logits, self._reqs)


@patch(
    "model_executor.model_runner.ModelRunner._preprocess_logits",
    remove_when="A failed processor or a row without a token ends only its request.",
)
def _finish_the_logits(
    original: Original,
    runner: ModelRunner,
    output: LogitsProcessorOutput,
    info: SamplingBatchInfo,
    **kwargs: object,
) -> object:
    """SGLang would die of a processor's error or an empty row. This follows its own masks."""
    state, is_dead = original(runner, output, info, **kwargs), None
    if info.has_custom_logit_processor:
        processors.apply(output.next_token_logits, info, info.lilicorr_reqs, note_failure)
    if info.has_custom_logit_processor or info.grammars:
        is_dead = clear(output.next_token_logits.unsqueeze(1), info.temperatures)
    dead_ends.report(output, is_dead)
    return state
