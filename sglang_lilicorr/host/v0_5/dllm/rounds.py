"""Every patch to SGLang that our unmasking rules need. A server that selects none sees none."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.dllm.algorithm import algo_name_to_cls
from sglang.srt.dllm.algorithm.base import DllmAlgorithm
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from sglang_lilicorr.diffusion.denoiser import Denoiser
from sglang_lilicorr.diffusion.rows import STORE_BEFORE_READING, most_rows
from sglang_lilicorr.host import patching
from sglang_lilicorr.host.v0_5.dllm import admission, results
from sglang_lilicorr.host.v0_5.dllm.config import load_config
from sglang_lilicorr.host.v0_5.dllm.requests import why_refused, why_refused_early
from sglang_lilicorr.host.v0_5.output import stop_regex, streams
from sglang_lilicorr.host.v0_5.scheduler import gate

Original = Callable[..., Any]

_SRT = "sglang.srt."
_SCHEDULER = _SRT + "dllm.mixin.scheduler.SchedulerDllmMixin."


class RegistryAlgorithm(DllmAlgorithm):
    """Stands for every rule of ours. SGLang builds one in each scheduler, before the KV pools."""

    supported_attention_backends = (*STORE_BEFORE_READING, "flashinfer")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._config = config
        self._seeds = cache(random.Random)
        self._denoiser = cache(lambda runner: Denoiser(runner, config))
        patching.install(
            {
                **gate.hooks(why_refused_early),
                **stop_regex.HOOKS,
                **streams.HOOKS,
                _SRT + "mem_cache.kv_cache_configurator.KVCacheConfigurator.resolve_max_num_reqs": (
                    self._make_room_for_rows
                ),
                _SRT + "layers.logits_processor.LogitsProcessor._get_dllm_logits": _skip_lm_head,
                _SCHEDULER + "_process_dllm_batches": self._fill_round,
                _SRT + "managers.tp_worker.TpModelWorker.forward_batch_generation": self._run_round,
                _SCHEDULER + "process_batch_result_dllm": patching.instead(results.process_round),
                _SCHEDULER + "finish_dllm_forward": patching.instead(results.prepare_next_round),
                _SRT + "managers.scheduler.Scheduler.pause_generation": _pause,
                _SRT + "managers.scheduler_components.internal_state."
                "SchedulerInternalStateController._add_speculative": self._report,
            }
        )

    @classmethod
    def validate_request(cls, req: Any) -> str | None:
        return why_refused(req)

    def _make_room_for_rows(self, original: Original, configurator: Any, capacity: int) -> int:
        """This number also sizes SGLang's graphs and buffers, and a request has several rows."""
        rows = min(most_rows(self._config), capacity // self.block_size)
        return max(original(configurator, capacity), rows)

    def _fill_round(self, _original: Original, scheduler: Any, adder: Any, **_: Any) -> Any:
        admission.fill_round(scheduler, adder, self._seeds(scheduler.random_seed))
        return ForwardMode.DLLM_EXTEND

    def _run_round(self, _original: Original, worker: Any, batch: Any, **_: Any) -> Any:
        """Stock's `run` sees neither the requests nor any row but their current block."""
        replayed = self._denoiser(worker.model_runner).run(batch.reqs)
        return GenerationBatchResult(can_run_cuda_graph=replayed)

    def _report(self, original: Original, controller: Any, state: dict[str, Any]) -> None:
        """Adds our block size and counts to /server_info."""
        original(controller, state)
        state["lilicorr"] = self._denoiser(controller.scheduler.tp_worker.model_runner).report()


def _skip_lm_head(_original: Original, _processor: Any, hidden: Tensor, *_: Any) -> Any:
    """The denoiser applies it, to the rows that need it."""
    return LogitsProcessorOutput(next_token_logits=None, full_logits=hidden)


def _pause(original: Original, scheduler: Any, order: Any) -> Any:
    """Stock would queue each retracted request a second time, and crash when it goes on."""
    if order.mode == "retract":
        admission.retract_all(scheduler)
    return original(scheduler, order)


def _find_class(original: Original, name: str) -> type:
    return original(name) if name in algo_name_to_cls else RegistryAlgorithm


def _load_config(original: Original, server_args: Any) -> Any:
    """Stock's takes the block size and the mask from a fixed table."""
    name = resolving_view(server_args).dllm_algorithm
    return original(server_args) if name in (None, *algo_name_to_cls) else load_config(server_args)


@cache
def install_bridge() -> None:
    """For every process of a server. Stock's own algorithms pass through."""
    patching.install(
        {
            _SRT + "dllm.algorithm.get_algorithm_cls": _find_class,
            _SRT + "dllm.config.DllmConfig.from_server_args": _load_config,
        }
    )
