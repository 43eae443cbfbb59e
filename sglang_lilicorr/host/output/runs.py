"""A run is cut where plain decoding would stop, before anything has read it.

SGLang takes the whole run and hides its end from the client alone. Sessions, counts and metrics
would keep those tokens.
"""

from collections.abc import Callable

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req, ScheduleBatch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import mamba_track_grid

from sglang_lilicorr.host.compat.installed import scheduling
from sglang_lilicorr.host.output import metrics
from sglang_lilicorr.host.request_state import request_state_of
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.sampling import dead_ends

PROCESSOR = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
ONE_AT_A_TIME = "SGLang handles a step's tokens one at a time."


def settle(
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
    is_live: list[bool],
    whole: list[list[int]],
) -> list[list[int]]:
    """Of the `whole` runs, as far as their grammars took them, the tokens that are really added."""
    lengths, dead = result.accept_lens.tolist(), dead_ends.first_by_row(result)
    runs: list[list[int]] = []
    for row, req in enumerate(batch.reqs):
        if not is_live[row]:  # Overlap scheduling ran one step too many.
            runs.append([])
            continue
        run, failure = whole[row], request_state_of(req).failure
        if row in dead and dead[row] < lengths[row] and dead[row] <= len(run):
            run, failure = run[: dead[row]], dead_ends.failure_of(req)
        runs.append(run := cut(req, run, failure))
        req.kv.kv_committed_len += len(run)
        if _has_read_past_its_end(req, lengths[row] - len(run), processor.tree_cache.page_size):
            req.skip_radix_cache_insert = True
    metrics.count_step(processor.metrics_reporter, result, batch.reqs, runs)
    return runs


def cut(req: Req, run: list[int], failure: FINISH_ABORT | None = None) -> list[int]:
    """`run` through its first stop. If it has none, `failure` ends the request after it."""
    known, req_state = len(req.output_ids), request_state_of(req)
    abort, ends_grammar = req.to_finish, req_state.ends_grammar
    req.to_finish, req_state.ends_grammar = None, False
    length = len(run)
    # SGLang checks the last token itself, so only a failure needs to know of it here.
    for count, token in enumerate(run if failure else run[:-1], 1):
        req.output_ids.append(token)
        req.update_finish_state()
        if req.finished():
            length, failure = count, None
            break
    del req.output_ids[known:]
    req.finished_reason = req.finished_len = None
    req.to_finish, req_state.ends_grammar = abort or failure, ends_grammar
    return run[:length]


def _has_read_past_its_end(req: Req, dropped: int, page_size: int) -> bool:
    """Whether the recurrent state that the prefix cache would keep has read `dropped` tokens."""
    if not (dropped and req.kv.holds_mamba):
        return False
    if (checkpoints := req.kv.mamba_ping_pong_track_buffer) is None:
        return True
    interval = mamba_track_grid(page_size)
    return len(checkpoints) == 1 and req.kv.kv_committed_len % interval + dropped >= interval


@patch("managers.schedule_batch.Req.update_finish_state", remove_when=ONE_AT_A_TIME)
def _check_the_last_token(original: Original, req: Req, run_length: int = 1) -> None:
    """SGLang asks a grammar about the end of a run. `cut` has checked all but its last token."""
    grammar = req.grammar
    if grammar is not None and not request_state_of(req).ends_grammar:
        req.grammar = None
    original(req, min(run_length, 1))
    req.grammar = grammar


def advance_grammar(
    req: Req, run: int | list[int], accept: Callable[[int], list[int]], goes_on: bool
) -> list[int]:
    """Token by token, with SGLang's `accept`. Return those that the grammar took.

    With `goes_on`, plain decoding adds one token after a grammar's end, under `ignore_eos`.
    """
    req_state, abort = request_state_of(req), req.to_finish
    kept: list[int] = []
    for token in [run] if isinstance(run, int) else run:
        if req_state.failure or req_state.ends_grammar:
            break
        had_ended, req.to_finish = req.grammar.is_terminated(), None
        kept += accept(token)
        req_state.ends_grammar = had_ended if goes_on else req.grammar.is_terminated()
        req_state.failure, req.to_finish = req.to_finish, abort
    return kept


@patch(
    PROCESSOR + ".process_batch_result_prefill",
    remove_when="SGLang ends a request that has no token left.",
)
def _settle_prefill(
    original: Original,
    processor: SchedulerBatchResultProcessor,
    batch: ScheduleBatch,
    result: GenerationBatchResult,
) -> None:
    """A prefill's token may come from an empty row. A mixed chunk's others are decode steps."""
    discard_dead_ends(batch, result)
    if batch.decoding_reqs:
        scheduling.advance_grammars(processor, result, batch)
        for req in batch.decoding_reqs:
            req.to_finish = req.to_finish or request_state_of(req).failure
    original(processor, batch, result)


def discard_dead_ends(batch: ScheduleBatch, result: GenerationBatchResult) -> None:
    """Only a prompt's last chunk counts."""
    for row in dead_ends.first_by_row(result):
        req = batch.reqs[row]
        if req.sampling_params.max_new_tokens and not scheduling.has_more_chunks(req, batch):
            req.discard_output_reason = dead_ends.failure_of(req)
