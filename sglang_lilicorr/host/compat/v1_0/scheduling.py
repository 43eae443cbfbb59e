"""The scheduler's queues and results."""

from collections.abc import Callable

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

Runs = list[list[int]]
"""For each request of a batch, the tokens that one step adds."""

SETTLE_VERIFY = "_settle_spec_v2_verify"
"""The method of SGLang's result processor that turns a verify's result into runs."""
GOES_PAST_GRAMMAR_END = False
"""Whether plain decoding adds one token after a grammar's end, under `ignore_eos`."""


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


def settle_verify(
    cut_runs: Callable[[list[bool], Runs], Runs],
    _processor: SchedulerBatchResultProcessor,
    _result: GenerationBatchResult,
    _batch: ScheduleBatch,
    is_live: list[bool],
    runs: Runs,
) -> None:
    """Stand in for `SETTLE_VERIFY`. Its caller goes on to read `runs`, so they change in place."""
    runs[:] = cut_runs(is_live, runs)


def unpack_grammar_result(result: tuple[list[int], bool]) -> list[int]:
    """Return the accepted tokens from a result of SGLang's `_accept_grammar_tokens`."""
    return result[0]


def pack_grammar_result(tokens: list[int], has_failed: bool) -> tuple[list[int], bool]:
    """Make a result of `_accept_grammar_tokens`."""
    return tokens, has_failed
