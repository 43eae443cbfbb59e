"""After a round: finished blocks become output, and final KV goes to the prefix cache."""

from array import array

from sglang.srt.managers.schedule_batch import FINISH_LENGTH, Req, ReqLogprob, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.common import release_kv_cache

from sglang_lilicorr.diffusion.block import Block, Logprobs
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.v0_5.dllm.progress import next_block, progress_of
from sglang_lilicorr.host.v0_5.dllm.requests import wants_steps


@patch(
    "dllm.mixin.scheduler.SchedulerDllmMixin.process_batch_result_dllm",
    remove_when="A diffusion request may have several rows in a forward.",
)
def _process_round(
    _original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: GenerationBatchResult
) -> None:
    """Stock's expects one block of each request, whose KV is final."""
    scheduler.token_to_kv_pool_allocator.free_group_begin()
    news = [req for req in batch.reqs if _process(scheduler, req)]
    scheduler.output_streamer.stream_output(news, batch.return_logprob)
    scheduler.token_to_kv_pool_allocator.free_group_end()
    scheduler.metrics_reporter.report_prefill_stats(
        batch=batch,
        prefill_stats=batch.prefill_stats,
        can_run_cuda_graph=result.can_run_cuda_graph,
        dp_cooperation_info=batch.dp_cooperation_info,
    )


@patch(
    "dllm.mixin.scheduler.SchedulerDllmMixin.finish_dllm_forward",
    remove_when="A diffusion request may have several rows in a forward.",
)
def _prepare_next_round(_original: Original, scheduler: Scheduler, req: Req) -> None:
    """Stock's caches whole rounds. Later slots are kept only if `dllm_incomplete_ids` is set."""
    progress = progress_of(req)
    block = progress.block
    prompt_blocks = len(req.origin_input_ids) // len(block.tokens) * len(block.tokens)
    if req.kv.cache_protected_len < min(progress.stored, prompt_blocks):
        _cache(scheduler, req)  # As in plain decoding, the answer is cached when it is complete.
    req.prefix_len = block.start
    req.dllm_incomplete_ids = array("q", block.tokens if block.end == req.extend_end else ())


def _process(scheduler: Scheduler, req: Req) -> bool:
    """Whether there is anything to send."""
    progress = progress_of(req)
    block = progress.block
    if req.to_finish or req.sampling_params.max_new_tokens == 0:
        req.update_finish_state()
    elif block.is_done:
        _emit(scheduler, req, block)
        if not block.changed:
            progress.stored = block.end
        progress.block = next_block(req, block.choices)
        room = min(scheduler.model_config.context_len, scheduler.max_total_num_tokens)
        if not req.finished() and progress.block.end > room:
            req.finished_reason = FINISH_LENGTH(length=len(req.output_ids))
    else:
        return False
    if req.finished():
        _cache(scheduler, req)
        release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
        req.time_stats.set_completion_time()
    return True


def _emit(scheduler: Scheduler, req: Req, block: Block) -> None:
    """Token by token, so that the earliest stop wins."""
    if not req.output_ids:
        req.time_stats.set_prefill_finished_time()
        if wants_steps(req):
            req.customized_info = {"dllm_steps": []}
    req.full_untruncated_fill_ids[block.start : block.end] = array("q", block.tokens)
    for place in range(block.given, len(block.tokens)):
        req.output_ids.append(block.tokens[place])
        scheduler.metrics_reporter.num_generated_tokens += 1
        scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, block.tokens[place])
        if req.return_logprob:
            _add_logprobs(req.logprob, block.tokens[place], block.logprobs[place])
        if req.customized_info:
            req.customized_info["dllm_steps"].append(block.written_at[place])
        req.update_finish_state()
        if req.finished():
            return


def _add_logprobs(record: ReqLogprob, token: int, logprobs: Logprobs) -> None:
    record.output_token_logprobs_val.append(logprobs.own)
    record.output_token_logprobs_idx.append(token)
    if record.top_logprobs_num:
        record.output_top_logprobs_val.append(logprobs.top_values)
        record.output_top_logprobs_idx.append(logprobs.top_tokens)
    if record.token_ids_logprob:
        record.output_token_ids_logprobs_val.append(logprobs.of_tokens)
        record.output_token_ids_logprobs_idx.append(record.token_ids_logprob)


def _cache(scheduler: Scheduler, req: Req) -> None:
    """Only final KV: that of an answer's last block was computed over masks, and is dropped."""
    final = min(progress_of(req).stored, req.owned_kv_len())
    if not req.skip_radix_cache_insert and final > req.kv.cache_protected_len:
        scheduler.tree_cache.checkpoint(req, up_to=final)
