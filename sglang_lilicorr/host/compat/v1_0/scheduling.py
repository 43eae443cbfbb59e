"""The scheduler's queues and results."""

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunnerOutput

from sglang_lilicorr.interfaces import Barrier


def barrier_of(target: TpModelWorker, _of_this_step: Barrier | None) -> Barrier | None:
    return target.sampling_barrier


def advance_grammars(
    processor: SchedulerBatchResultProcessor, result: GenerationBatchResult, batch: ScheduleBatch
) -> None:
    processor.resolve_output_ids(result, batch)


def has_more_chunks(req: Req, batch: ScheduleBatch) -> bool:
    return req is batch.chunked_req


def pass_on(forward: ModelRunnerOutput, result: GenerationBatchResult) -> None:
    """What else the scheduler reads of a verify's forward."""
    result.kv_weight_version_record = forward.kv_weight_version_record


def has_unread_step(scheduler: Scheduler) -> bool:
    return bool(scheduler.inflight_steps)


def read_step(scheduler: Scheduler) -> None:
    step = scheduler.inflight_steps.popleft()
    scheduler.process_batch_result(step.batch, step.result)


def requeue_diffusion_requests(scheduler: Scheduler) -> None:
    """At the head of the scheduler's own queue."""
    move(scheduler.dllm_manager.waiting_queue, scheduler.waiting_queue, at=0)


def release(scheduler: Scheduler, req: Req) -> None:
    """All that a finished request holds, with nothing more for the prefix cache."""
    scheduler.request_retirer.release(req, checkpoint=False)
