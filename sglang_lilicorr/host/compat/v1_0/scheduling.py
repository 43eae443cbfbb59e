"""This module reaches the queues of SGLang's scheduler, and its handling of results."""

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
    """Return the call that waits until the grammars have taken the previous step's tokens."""
    return target.sampling_barrier


def advance_grammars(
    processor: SchedulerBatchResultProcessor, result: GenerationBatchResult, batch: ScheduleBatch
) -> None:
    """Make each request's grammar take the tokens of `result`."""
    processor.resolve_output_ids(result, batch)


def has_more_chunks(req: Req, batch: ScheduleBatch) -> bool:
    """Tell whether more of the request's prompt remains to be prefilled after this batch."""
    return req is batch.chunked_req


def pass_on(forward: ModelRunnerOutput, result: GenerationBatchResult) -> None:
    """Copy into the step's result what else the scheduler reads of a verify's forward."""
    result.kv_weight_version_record = forward.kv_weight_version_record


def has_unread_step(scheduler: Scheduler) -> bool:
    """Tell whether overlap scheduling has launched a step whose result it has yet to process."""
    return bool(scheduler.inflight_steps)


def read_step(scheduler: Scheduler) -> None:
    """Process the oldest such result now."""
    step = scheduler.inflight_steps.popleft()
    scheduler.process_batch_result(step.batch, step.result)


def requeue_diffusion_requests(scheduler: Scheduler) -> None:
    """Move the diffusion manager's requests to the head of the scheduler's waiting queue."""
    move(scheduler.dllm_manager.waiting_queue, scheduler.waiting_queue, at=0)


def release(scheduler: Scheduler, req: Req) -> None:
    """Free all that a finished request holds, and add nothing more to the prefix cache."""
    scheduler.request_retirer.release(req, checkpoint=False)


def settle_verify(
    cut_runs: Callable[[list[bool], Runs], Runs],
    _processor: SchedulerBatchResultProcessor,
    _result: GenerationBatchResult,
    _batch: ScheduleBatch,
    is_live: list[bool],
    runs: Runs,
) -> Runs:
    """Stand in for `SETTLE_VERIFY`. Its caller goes on to read `runs`, so they change in place."""
    runs[:] = cut_runs(is_live, runs)
    return runs


def unpack_grammar_result(result: tuple[list[int], bool]) -> list[int]:
    """Return the accepted tokens from a result of SGLang's `_accept_grammar_tokens`."""
    return result[0]


def pack_grammar_result(tokens: list[int], has_failed: bool) -> tuple[list[int], bool]:
    """Make a result of `_accept_grammar_tokens`."""
    return tokens, has_failed
