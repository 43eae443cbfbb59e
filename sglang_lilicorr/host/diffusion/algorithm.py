"""This module presents our unmasking rules to SGLang as one of its diffusion algorithms."""

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.dllm.algorithm.base import DllmAlgorithm
from sglang.srt.dllm.config import DllmConfig
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.diffusion.config import DiffusionConfig
from sglang_lilicorr.diffusion.denoiser import Denoiser
from sglang_lilicorr.host import patches
from sglang_lilicorr.host.diffusion import backends, runner
from sglang_lilicorr.host.diffusion.requests import why_refused, why_refused_early
from sglang_lilicorr.host.launch.diffusion_config import (
    STORE_BEFORE_READING,
    is_causal,
    load_config,
    lookahead_of,
)
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.scheduler.ranks import Ranks
from sglang_lilicorr.host.selection import is_ours


class RegistryAlgorithm(DllmAlgorithm):
    """This class stands for every rule in the registry of `dllm_algorithms`.

    SGLang builds one in each scheduler before the KV pools, which is in time to patch that process.
    """

    supported_attention_backends = STORE_BEFORE_READING

    def __init__(self, config: DllmConfig) -> None:
        super().__init__(config)
        self._denoiser: Denoiser | None = None
        self._lookahead = lookahead_of(config)
        self._is_causal = is_causal(config)
        backends.register(config.block_size)
        patches.install(patches.DIFFUSION_SCHEDULER)

    @classmethod
    def validate_request(cls, req: Req) -> str | None:
        return why_refused(req)

    def why_refused_early(self, scheduler: Scheduler, req: TokenizedGenerateReqInput) -> str | None:
        """`scheduler.gate` asks this before SGLang has made a `Req` of the request."""
        return why_refused_early(scheduler, req)

    def denoiser(self, model_runner: ModelRunner) -> Denoiser:
        """Return the denoiser. It is built on first use, since it needs the captured graphs."""
        if self._denoiser is None:
            is_fused = model_runner.prefill_attention_backend_str in STORE_BEFORE_READING
            config = DiffusionConfig(
                block_size=self.block_size,
                mask_id=self.mask_id,
                rows=model_runner.max_running_requests,
                is_fused=is_fused,
                first_done_first_out=self.fdfo,
                is_causal=self._is_causal,
                lookahead=self._lookahead if is_fused else 0,
            )
            self._runner = runner.DiffusionRunner(model_runner, self.block_size)
            self._denoiser = Denoiser(config, self._runner, Ranks())
        return self._denoiser

    def report(self, model_runner: ModelRunner) -> dict[str, object]:
        """Return the fields under `lilicorr` in /server_info."""
        denoiser = self.denoiser(model_runner)
        return {
            "block_size": self.block_size,
            "mask_id": self.mask_id,
            "fused": denoiser.config.is_fused,
            "forwards": dict(self._runner.block_forward.counts),
            "steps": denoiser.steps,
            "lookahead": denoiser.config.lookahead,
            "guesses": denoiser.lookahead.guesses,
            "hits": denoiser.lookahead.hits,
        }


@patch("dllm.algorithm.get_algorithm_cls", remove_when="A plugin can register a diffusion rule.")
def _find_class(original: Original, name: str) -> type:
    """SGLang knows only the algorithms in its own package."""
    return RegistryAlgorithm if is_ours(None, name) else original(name)


@patch(
    "dllm.config.DllmConfig.from_server_args",
    remove_when="A diffusion algorithm can supply its own configuration.",
)
def _load_config(original: Original, server_args: ServerArgs) -> DllmConfig | None:
    """SGLang takes the block size and the mask token from a fixed table of models."""
    name = resolving_view(server_args).dllm_algorithm
    return load_config(server_args) if is_ours(None, name) else original(server_args)
