"""This module cuts a step's tokens where plain decoding would stop, before anything reads them.

A *run* is the tokens that one step adds to one request. SGLang takes a whole run, and hides the
tokens past a stop from the client alone. Sessions, counts and metrics would still keep them.
"""

from functools import partial

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req, ScheduleBatch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import mamba_track_grid

from sglang_lilicorr.host.compat.installed import scheduling
from sglang_lilicorr.host.output import metrics
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import request_state_of
from sglang_lilicorr.host.sampling import dead_ends

_PROCESSOR = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_ONE_AT_A_TIME = "SGLang handles a step's tokens one at a time."


@patch(f"{_PROCESSOR}.{scheduling.SETTLE_VERIFY}", remove_when=_ONE_AT_A_TIME)
def _settle_verify(
    _original: Original,
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
    *args: list,
    **kwargs: list,
) -> object:
    """SGLang keeps all the tokens that a step accepted, even those past a request's stop."""
    cut_runs = partial(_cut_runs, processor, result, batch)
    return scheduling.settle_verify(cut_runs, processor, result, batch, *args, **kwargs)


def _cut_runs(
    processor: SchedulerBatchResultProcessor,
    result: GenerationBatchResult,
    batch: ScheduleBatch,
    is_live: list[bool],
    uncut: list[list[int]],
) -> list[list[int]]:
    """Return the tokens that each request really gets, and count them as committed.

    The `uncut` runs reach as far as the requests' grammars took them.
    """
    accepted_lengths = result.accept_lens.tolist()
    dead_end_of_row = dead_ends.first_by_row(result)
    runs: list[list[int]] = []
    for row, req in enumerate(batch.reqs):
        if not is_live[row]:  # Overlap scheduling ran a step after the request had left.
            runs.append([])
            continue
        run = uncut[row]
        failure = request_state_of(req).grammar_error
        # A dead end counts only if the step accepted the path to it, and the grammar took that too.
        dead_end = dead_end_of_row.get(row)
        if dead_end is not None and dead_end < accepted_lengths[row] and dead_end <= len(run):
            run = run[:dead_end]
            failure = dead_ends.failure_of(req)
        run = cut(req, run, failure)
        runs.append(run)
        req.kv.kv_committed_len += len(run)
        dropped = accepted_lengths[row] - len(run)
        if _has_read_past_its_end(req, dropped, processor.tree_cache.page_size):
            req.skip_radix_cache_insert = True
    metrics.count_step(processor.metrics_reporter, result, batch.reqs, runs)
    return runs


def cut(req: Req, run: list[int], failure: FINISH_ABORT | None = None) -> list[int]:
    """Return `run` up to and including its first stop. With none, `failure` ends the request.

    To find the stop, this tries the tokens on the request one at a time, and then takes them back.
    """
    state = request_state_of(req)
    known_length = len(req.output_ids)
    # A pending abort and the grammar's end hold only after the whole run, so they are put aside.
    pending_abort = req.to_finish
    ends_grammar = state.ends_grammar
    req.to_finish = None
    state.ends_grammar = False

    length = len(run)
    # SGLang checks the last token itself. It matters here only if its stop would cancel a failure.
    for count, token in enumerate(run if failure else run[:-1], 1):
        req.output_ids.append(token)
        req.update_finish_state()
        if req.finished():
            length = count
            failure = None
            break

    del req.output_ids[known_length:]
    req.finished_reason = req.finished_len = None
    req.to_finish = pending_abort or failure
    state.ends_grammar = ends_grammar
    return run[:length]


def _has_read_past_its_end(req: Req, dropped: int, page_size: int) -> bool:
    """Tell whether the recurrent state that the prefix cache would keep has read dropped tokens.

    `dropped` counts the tokens that the step committed to that state, but that lie past the stop.
    """
    if not (dropped and req.kv.holds_mamba):
        return False
    checkpoints = req.kv.mamba_ping_pong_track_buffer
    if checkpoints is None:  # The cache would keep the live state, which has read the whole run.
        return True
    interval = mamba_track_grid(page_size)
    crosses_checkpoint = req.kv.kv_committed_len % interval + dropped >= interval
    # With two buffers, the previous checkpoint survives. A single one has been overwritten.
    return len(checkpoints) == 1 and crosses_checkpoint


@patch("managers.schedule_batch.Req.update_finish_state", remove_when=_ONE_AT_A_TIME)
def _check_the_last_token(original: Original, req: Req, run_length: int = 1) -> None:
    """SGLang checks a whole run for stops, and asks a grammar that may be ahead of the token.

    `cut` has already checked every token but the last.
    """
    grammar = req.grammar
    if grammar is not None and not request_state_of(req).ends_grammar:
        # The grammar may have ended at a later token, so SGLang must not see it yet.
        req.grammar = None
    original(req, min(run_length, 1))
    req.grammar = grammar


@patch(f"{_PROCESSOR}._accept_grammar_tokens", remove_when=_ONE_AT_A_TIME)
def _advance_grammar(
    original: Original, processor: SchedulerBatchResultProcessor, req: Req, run: int | list[int]
) -> object:
    """SGLang would end a request at a grammar's error, even one that lies past the request's stop.

    Under `ignore_eos`, a run must also end at the token at which plain decoding would.
    """
    state = request_state_of(req)
    pending_abort = req.to_finish
    kept: list[int] = []
    for token in [run] if isinstance(run, int) else run:
        if state.grammar_error or state.ends_grammar:
            break
        had_ended = req.grammar.is_terminated()
        req.to_finish = None
        kept += scheduling.unpack_grammar_result(original(processor, req, token))
        if scheduling.GOES_PAST_GRAMMAR_END:
            state.ends_grammar = had_ended
        else:
            state.ends_grammar = req.grammar.is_terminated()
        # SGLang reports a grammar's error in `to_finish`. `cut` decides later whether it counts.
        state.grammar_error = req.to_finish
        req.to_finish = pending_abort
    return scheduling.pack_grammar_result(kept, has_failed=state.grammar_error is not None)


@patch(
    f"{_PROCESSOR}.process_batch_result_prefill",
    remove_when="SGLang ends a request that has no token left.",
)
def _settle_prefill(
    original: Original,
    processor: SchedulerBatchResultProcessor,
    batch: ScheduleBatch,
    result: GenerationBatchResult,
) -> None:
    """SGLang would return a prefill's token even if it was drawn where no token was allowed.

    A mixed chunk also holds decoding requests, whose grammars' errors must end them.
    """
    discard_dead_ends(batch, result)
    if batch.decoding_reqs:
        scheduling.advance_grammars(processor, result, batch)
        for req in batch.decoding_reqs:
            req.to_finish = req.to_finish or request_state_of(req).grammar_error
    original(processor, batch, result)


def discard_dead_ends(batch: ScheduleBatch, result: GenerationBatchResult) -> None:
    """Fail each request of a prefill that had no token left to draw after its prompt.

    The token after any but a prompt's last chunk is thrown away anyway.
    """
    for row in dead_ends.first_by_row(result):
        req = batch.reqs[row]
        if req.sampling_params.max_new_tokens and not scheduling.has_more_chunks(req, batch):
            req.discard_output_reason = dead_ends.failure_of(req)
