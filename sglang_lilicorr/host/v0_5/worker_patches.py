"""Every patch to SGLang that LILICORR needs. The worker installs them, so nothing else sees any."""

from collections.abc import Callable
from typing import Any

from sglang_lilicorr.host.patching import Hooks
from sglang_lilicorr.host.v0_5.attention import backends as attention
from sglang_lilicorr.host.v0_5.aux_hidden import tap
from sglang_lilicorr.host.v0_5.output import figures, runs, sessions, stop_regex, streams
from sglang_lilicorr.host.v0_5.sampling import first_token, grammar
from sglang_lilicorr.host.v0_5.sampling.seeds import draw_seeded
from sglang_lilicorr.host.v0_5.scheduler import admission, gate, weights
from sglang_lilicorr.host.v0_5.scheduler.admission import spare_columns
from sglang_lilicorr.host.v0_5.scheduler.requests import why_refused

Original = Callable[..., Any]


def _widen_rows(original: Original) -> int:
    """At page size 1, a request near the context limit would write into the next one's row."""
    return max(original(), spare_columns())


def _relay_no_hidden_states(_original: Original) -> bool:
    """SGLang exempts the DFlash family from this relay by name."""
    return False


def _override_only_the_target(original: Original, *args: Any, **kwargs: Any) -> None:
    """SGLang applies --json-model-override-args, such as the target's RoPE, to the drafter too."""
    if kwargs.get("is_draft_model"):
        kwargs["model_override_args"] = "{}"
    original(*args, **kwargs)


def _report(original: Original, controller: Any, state: dict[str, Any]) -> None:
    """Adds our shape and forward counts to /server_info."""
    original(controller, state)
    state["lilicorr"] = controller.scheduler.draft_worker.report()


_SRT = "sglang.srt."
HOOKS: Hooks = {
    **admission.HOOKS,
    **attention.HOOKS,
    **figures.HOOKS,
    **first_token.HOOKS,
    **grammar.HOOKS,
    **gate.hooks(why_refused),
    **runs.HOOKS,
    **sessions.HOOKS,
    **stop_regex.HOOKS,
    **streams.HOOKS,
    **weights.HOOKS,
    _SRT + "configs.model_config.ModelConfig.__init__": _override_only_the_target,
    _SRT + "model_executor.model_runner.configure_aux_hidden_state_capture": tap,
    _SRT + "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": _widen_rows,
    _SRT + "speculative.spec_utils.spec_need_hidden_states": _relay_no_hidden_states,
    _SRT + "layers.sampler.Sampler._sample_from_probs": draw_seeded,
    _SRT + "managers.scheduler_components.internal_state."
    "SchedulerInternalStateController._add_speculative": _report,
}
