"""SGLang draws the token after a prompt. No request may keep it from drawing the others'."""

from collections.abc import Callable

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

from sglang_lilicorr.host.patching import Hooks, instead
from sglang_lilicorr.host.v0_5.sampling import dead_ends
from sglang_lilicorr.speculative.sampling import processors


def _name_the_requests(
    original: Callable[..., GenerationBatchResult],
    worker: TpModelWorker,
    batch: ScheduleBatch | None,
    *args: object,
    **kwargs: object,
) -> GenerationBatchResult:
    """SGLang's sampling sees only tensors. It drops this copy of its state after the forward."""
    if batch is not None:
        batch.sampling_info.lilicorr_reqs = batch.reqs
    return original(worker, batch, *args, **kwargs)


def _finish_the_logits(
    original: Callable[..., object],
    runner: ModelRunner,
    output: LogitsProcessorOutput,
    info: SamplingBatchInfo,
    **kwargs: object,
) -> object:
    """After the penalties, the grammars and the bias."""
    state, is_dead = original(runner, output, info, **kwargs), None
    if info.has_custom_logit_processor:
        processors.apply(output.next_token_logits, info, info.lilicorr_reqs)
    if info.has_custom_logit_processor or info.grammars:
        is_dead = dead_ends.clear(output.next_token_logits.unsqueeze(1), info.temperatures)
    dead_ends.report(output, is_dead)
    return state


_SRT = "sglang.srt."
HOOKS: Hooks = {
    _SRT + "managers.tp_worker.TpModelWorker.forward_batch_generation": _name_the_requests,
    _SRT + "model_executor.model_runner.ModelRunner._preprocess_logits": _finish_the_logits,
    _SRT + "layers.sampler.apply_custom_logit_processor": instead(lambda *_: None),
}
