"""After a round: finished blocks become output, and final KV goes to the prefix cache."""

from array import array
from dataclasses import replace

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.observability.metrics_collector import QueueCount

from sglang_lilicorr.diffusion.block import Block, Logprobs
from sglang_lilicorr.host.compat.installed import names, scheduling
from sglang_lilicorr.host.diffusion.progress import progress_of
from sglang_lilicorr.host.diffusion.requests import wants_steps
from sglang_lilicorr.host.patching import Original, patch


@patch(
    "dllm.mixin.scheduler.SchedulerDllmMixin.process_batch_result_dllm",
    remove_when="A diffusion request may have several rows in a forward.",
)
def _process_round(
    _original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: GenerationBatchResult
) -> None:
    """Stock's expects one block of each request, whose KV is final, and calls it a prefill."""
    metrics, own = scheduler.metrics_reporter, [*map(progress_of, batch.reqs)]
    before, new = metrics.num_generated_tokens, sum(one.is_new for one in own)
    has_stepped = any(one.done or one.block.steps for one in own)
    scheduler.token_to_kv_pool_allocator.free_group_begin()
    news = [req for req in batch.reqs if _process(scheduler, req)]
    scheduler.output_streamer.stream_output(news, batch.return_logprob)
    scheduler.token_to_kv_pool_allocator.free_group_end()
    if new:  # A prompt counts when it is admitted, though its rows may take several forwards.
        running = QueueCount.from_reqs(batch.reqs[:-new], scheduler.enable_priority_scheduling)
        stats = replace(batch.prefill_stats, num_new_seqs=new, num_running_reqs=running)
        metrics.report_prefill_stats(batch, stats, result.can_run_cuda_graph)
    if has_stepped:
        metrics.forward_ct_decode = (metrics.forward_ct_decode + 1) % (1 << 30)
        written = metrics.num_generated_tokens - before
        metrics.report_decode_stats(result.can_run_cuda_graph, batch, written)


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
    req.prefix_len = min(block.start, req.extend_end)  # A guess may have finished a further block.
    req.dllm_incomplete_ids = array("q", block.tokens if block.end == req.extend_end else ())


def _process(scheduler: Scheduler, req: Req) -> bool:
    """Whether there is anything to send."""
    progress = progress_of(req)
    done, progress.done, progress.is_new = progress.done, [], False
    if req.to_finish or req.sampling_params.max_new_tokens == 0:
        req.update_finish_state()
    elif done:
        for block in done:
            if not req.finished():
                _emit(scheduler, req, block)
    else:
        return False
    if req.finished():
        _cache(scheduler, req)
        scheduling.release(scheduler, req)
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


def _add_logprobs(record: names.ReqLogprob, token: int, logprobs: Logprobs) -> None:
    record.output_token_logprobs_val.append(logprobs.value)
    record.output_token_logprobs_idx.append(token)
    if record.top_logprobs_num:
        record.output_top_logprobs_val.append(logprobs.top_values)
        record.output_top_logprobs_idx.append(logprobs.top_tokens)
    if record.token_ids_logprob:
        record.output_token_ids_logprobs_val.append(logprobs.of_tokens)
        record.output_token_ids_logprobs_idx.append(record.token_ids_logprob)


def _cache(scheduler: Scheduler, req: Req) -> None:
    """Only final KV: that of an answer's last block was computed over masks, and is dropped."""
    known, size = len(req.origin_input_ids) + len(req.output_ids), req.dllm_config.block_size
    final = min(progress_of(req).stored, req.owned_kv_len(), known // size * size)
    if not req.skip_radix_cache_insert and final > req.kv.cache_protected_len:
        scheduler.tree_cache.checkpoint(req, up_to=final)
