"""Patches the scheduler to fill and run each round with our rows. `results` reads the round."""

import random
from functools import cache

from sglang.srt.dllm.config import DllmConfig
from sglang.srt.managers.io_struct import PauseGenerationReqInput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_server_args

from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.diffusion import admission
from sglang_lilicorr.host.diffusion.progress import progress_of
from sglang_lilicorr.host.launch.diffusion_config import rows_of
from sglang_lilicorr.host.patching import Original, patch

_SEVERAL_ROWS = "SGLang's diffusion scheduler lets a request have several rows in a forward."
# One generator for the life of the process. It seeds the requests that bring no seed.
_seed_generator = cache(random.Random)


@patch(
    "mem_cache.kv_cache_configurator.KVCacheConfigurator.resolve_max_num_reqs",
    remove_when=_SEVERAL_ROWS,
)
def _make_room_for_rows(
    original: Original, configurator: KVCacheConfigurator, capacity: int
) -> int:
    """SGLang sizes its graphs and buffers for one row a request, and ours may have several."""
    config = DllmConfig.from_server_args(get_server_args())
    rows = min(rows_of(config), capacity // config.block_size)
    return max(original(configurator, capacity), rows)


@patch("dllm.mixin.scheduler.SchedulerDllmMixin._process_dllm_batches", remove_when=_SEVERAL_ROWS)
def _fill_round(
    _original: Original, scheduler: Scheduler, adder: names.PrefillAdder, **_: object
) -> ForwardMode:
    """SGLang gives a request the KV slots of only one block in each round."""
    admission.fill_round(scheduler, adder, _seed_generator(scheduler.random_seed))
    return ForwardMode.DLLM_EXTEND


@patch("managers.tp_worker.TpModelWorker.forward_batch_generation", remove_when=_SEVERAL_ROWS)
def _run_round(
    _original: Original, worker: TpModelWorker, batch: ScheduleBatch, **_: object
) -> GenerationBatchResult:
    """SGLang's `DllmAlgorithm.run` gets neither the requests nor any block but the current one."""
    denoiser = worker.dllm_algorithm.denoiser(worker.model_runner)
    denoiser.runner.tree_cache = batch.tree_cache
    replayed = denoiser.run({req: progress_of(req) for req in batch.reqs})
    return GenerationBatchResult(can_run_cuda_graph=replayed)


@patch(
    "managers.scheduler.Scheduler.pause_generation",
    remove_when="SGLang can retract a diffusion request.",
)
def _pause(original: Original, scheduler: Scheduler, request: PauseGenerationReqInput) -> object:
    """A pause that retracts would queue each diffusion request twice, and crash on resuming."""
    if request.mode == "retract":
        admission.retract_all(scheduler)
    return original(scheduler, request)
