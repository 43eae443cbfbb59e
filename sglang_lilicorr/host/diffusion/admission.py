"""Which requests run in a round, and how far their KV slots reach.

Stock gives a request one block a round. We give it the slots up to its current block's end at once,
and `rows` decides how many of them a forward fills.
"""

import logging
import random
from array import array

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import release_kv_cache

import dllm_algorithms
from sglang_lilicorr.diffusion.block import RequestOptions
from sglang_lilicorr.host.compat.installed import names, scheduling
from sglang_lilicorr.host.diffusion.progress import begin, progress_of
from sglang_lilicorr.host.diffusion.requests import choices_of

logger = logging.getLogger(__name__)


def fill_round(scheduler: Scheduler, adder: names.PrefillAdder, seeds: random.Random) -> None:
    """Put the round's requests into `adder`. Tensor-parallel ranks must have equal `seeds`."""
    queue = scheduler.dllm_manager.waiting_queue
    running = [req for req in queue if req.kv.holds_kv]
    while len(running) > 1 and sum(map(_new_slots, running)) > _free_slots(scheduler):
        logger.warning("The KV cache is full. %s waits, to be prefilled again.", running[-1].rid)
        _retract(scheduler, running.pop())
    for req in running:
        _add(adder, req, cached=0)
    adder.log_input_tokens = adder.reprocessed_log_input_tokens = 0  # Those are decoding.
    for req in queue:
        if len(adder.can_run_list) == scheduler.max_running_requests:
            break
        if not req.kv.holds_kv and not _admit(scheduler, adder, req, seeds):
            break


def retract_all(scheduler: Scheduler) -> None:
    """Every request gives up its KV and goes back to the head of the scheduler's own queue."""
    for req in scheduler.dllm_manager.waiting_queue:
        if req.kv.holds_kv:
            _retract(scheduler, req)
    scheduling.requeue_diffusion_requests(scheduler)
    scheduler.last_batch = None


def _admit(scheduler: Scheduler, adder: names.PrefillAdder, req: Req, seeds: random.Random) -> bool:
    if req.dllm_config is None:  # SGLang leaves it out of some requests that it has refused.
        req.init_diffusion_llm(scheduler.dllm_config)
    if progress_of(req) is None:
        if req.to_finish:  # It runs one round to deliver its error, and may be unchecked.
            choices = RequestOptions(dllm_algorithms.create("low_confidence", {"threshold": 0}))
        else:
            choices = choices_of(req, seeds.getrandbits(63), scheduler.device)
        begin(req, choices)
    req.init_next_round_input(scheduler.tree_cache)
    if req.dllm_config.requires_separate_context_encoding:
        req.init_next_round_input()  # Only now does SGLang make room for a block.
    lock = scheduler.tree_cache.lock(req.last_node)  # A cached prefix that is in use frees nothing.
    if adder.can_run_list and _new_slots(req) + _later_slots(req) > adder.rem_total_tokens:
        scheduler.tree_cache.unlock(lock)
        return False
    req.lock, progress_of(req).stored = lock, req.prefix_len
    _add(adder, req, cached=req.prefix_len)
    masks = req.extend_end - len(req.origin_input_ids) - len(req.output_ids)
    adder.log_input_tokens -= masks
    adder.reprocessed_log_input_tokens -= masks * req.retracted_stain
    progress_of(req).is_new = True
    adder._account_prefill_cache_admission(req, req.prefix_len)
    return True


def _add(adder: names.PrefillAdder, req: Req, cached: int) -> None:
    req.extend_end = progress_of(req).block.end
    adder.can_run_list.append(req)
    adder._update_prefill_budget(cached, req.extend_len, _later_slots(req), req.retracted_stain)


def _retract(scheduler: Scheduler, req: Req) -> None:
    release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
    progress = progress_of(req)
    req.reset_for_retract()
    req.dllm_incomplete_ids, req.dllm_algo_state = array("q"), progress


def _new_slots(req: Req) -> int:
    held = req.kv.kv_allocated_len if req.kv.holds_kv else req.prefix_len
    return progress_of(req).block.end - held


def _later_slots(req: Req) -> int:
    """An estimate, as SGLang's own is. A request that outgrows it may cause a retraction."""
    left = req.sampling_params.max_new_tokens - len(req.output_ids)
    return min(max(left, 0), names.CLIP_MAX_NEW_TOKENS)


def _free_slots(scheduler: Scheduler) -> int:
    allocator = scheduler.token_to_kv_pool_allocator
    return allocator.available_size() + scheduler.tree_cache.evictable_size()
