"""A scheduler round on our rows. `RegistryAlgorithm` installs these patches."""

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
_seeds = cache(random.Random)


@patch(
    "mem_cache.kv_cache_configurator.KVCacheConfigurator.resolve_max_num_reqs",
    remove_when=_SEVERAL_ROWS,
)
def _make_room_for_rows(original: Original, pools: KVCacheConfigurator, capacity: int) -> int:
    """This number also sizes SGLang's graphs and buffers, and a request has several rows."""
    config = DllmConfig.from_server_args(get_server_args())
    return max(original(pools, capacity), min(rows_of(config), capacity // config.block_size))


@patch("dllm.mixin.scheduler.SchedulerDllmMixin._process_dllm_batches", remove_when=_SEVERAL_ROWS)
def _fill_round(
    _original: Original, scheduler: Scheduler, adder: names.PrefillAdder, **_: object
) -> ForwardMode:
    """Stock gives a request the slots of one block a round."""
    admission.fill_round(scheduler, adder, _seeds(scheduler.random_seed))
    return ForwardMode.DLLM_EXTEND


@patch("managers.tp_worker.TpModelWorker.forward_batch_generation", remove_when=_SEVERAL_ROWS)
def _run_round(
    _original: Original, worker: TpModelWorker, batch: ScheduleBatch, **_: object
) -> GenerationBatchResult:
    """`DllmAlgorithm.run` sees neither the requests nor any row but their current block."""
    denoiser = worker.dllm_algorithm.denoiser(worker.model_runner)
    denoiser.runner.tree_cache = batch.tree_cache
    replayed = denoiser.run({req: progress_of(req) for req in batch.reqs})
    return GenerationBatchResult(can_run_cuda_graph=replayed)


@patch(
    "managers.scheduler.Scheduler.pause_generation",
    remove_when="SGLang can retract a diffusion request.",
)
def _pause(original: Original, scheduler: Scheduler, order: PauseGenerationReqInput) -> object:
    """Stock would queue each retracted request a second time, and crash when it goes on."""
    if order.mode == "retract":
        admission.retract_all(scheduler)
    return original(scheduler, order)
