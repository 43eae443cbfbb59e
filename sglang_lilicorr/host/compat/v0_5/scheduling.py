"""This module reaches the queues of SGLang's scheduler, and its handling of results."""

from collections.abc import Callable

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.model_executor.model_runner import ModelRunnerOutput

from sglang_lilicorr.interfaces import Barrier

Runs = list[list[int]]
"""For each request of a batch, the tokens that one step adds."""

SETTLE_VERIFY = "_resolve_spec_v2_tokens"
"""The method of SGLang's result processor that turns a verify's result into runs."""
GOES_PAST_GRAMMAR_END = True
"""Whether plain decoding adds one token after a grammar's end, under `ignore_eos`."""


def barrier_of(_target: TpModelWorker, of_this_step: Barrier | None) -> Barrier | None:
    """Return the call that waits until the grammars have taken the previous step's tokens."""
    return of_this_step


def advance_grammars(
    processor: SchedulerBatchResultProcessor, result: GenerationBatchResult, batch: ScheduleBatch
) -> None:
    """Make each request's grammar take the tokens of `result`."""
    processor.advance_grammar_fsm(result, batch)


def has_more_chunks(req: Req, _batch: ScheduleBatch) -> bool:
    """Tell whether more of the request's prompt remains to be prefilled after this batch."""
    return req.inflight_middle_chunks > 0


def pass_on(_forward: ModelRunnerOutput, _result: GenerationBatchResult) -> None:
    """This version's scheduler reads nothing else of a verify's forward."""


def has_unread_step(scheduler: Scheduler) -> bool:
    """Tell whether overlap scheduling has launched a step whose result it has yet to process."""
    return bool(scheduler.enable_overlap and scheduler.result_queue)


def read_step(scheduler: Scheduler) -> None:
    """Process the oldest such result now."""
    scheduler.process_batch_result(*scheduler.result_queue.popleft())


def requeue_diffusion_requests(scheduler: Scheduler) -> None:
    """Move the diffusion manager's requests to the head of the scheduler's waiting queue."""
    manager = scheduler.dllm_manager
    manager.filter_finished_reqs()
    scheduler.waiting_queue[:0] = manager.waiting_queue
    manager.waiting_queue = []
    manager.staging_queue = []


def release(scheduler: Scheduler, req: Req) -> None:
    """Free all that a finished request holds, and add nothing more to the prefix cache."""
    release_kv_cache(req, scheduler.tree_cache, checkpoint=False)


def settle_verify(
    cut_runs: Callable[[list[bool], Runs], Runs],
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
) -> Runs:
    """Stand in for `SETTLE_VERIFY`. `cut_runs` gets which requests are live, and the uncut runs."""
    processor.advance_grammar_fsm(result, batch)
    rows = result.next_token_ids.view(len(batch.reqs), -1).tolist()
    lengths = result.accept_lens.tolist()
    uncut = [
        rows[row][:length] if req.grammar is None else result.grammar_retained_tokens[row]
        for row, (req, length) in enumerate(zip(batch.reqs, lengths, strict=True))
    ]
    is_live = [not (req.finished() or req.is_retracted) for req in batch.reqs]
    return cut_runs(is_live, uncut)


def unpack_grammar_result(result: list[int]) -> list[int]:
    """Return the accepted tokens from a result of SGLang's `_accept_grammar_tokens`."""
    return result


def pack_grammar_result(tokens: list[int], has_failed: bool) -> list[int]:
    """Make a result of `_accept_grammar_tokens`, which in this version is only the tokens."""
    return tokens
