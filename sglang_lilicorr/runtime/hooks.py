"""Every patch to SGLang that LILICORR needs. The worker installs them, so nothing else sees any."""

from collections.abc import Callable
from typing import Any

from sglang_lilicorr.runtime import admission
from sglang_lilicorr.runtime.admission import spare_columns
from sglang_lilicorr.runtime.attention import hooks as attention
from sglang_lilicorr.runtime.patching import Hooks
from sglang_lilicorr.runtime.refusals import why_refused
from sglang_lilicorr.runtime.sampling.seeds import draw_seeded
from sglang_lilicorr.runtime.taps import tap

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


def _refuse_inexact_requests(original: Original, req: Any, enable_overlap: bool) -> str | None:
    """A refused request still joins a prefill, so it is disarmed."""
    if reason := why_refused(req):
        req.custom_logit_processor = req.sampling_params.logit_bias = None
    return reason or original(req, enable_overlap)


def _stop_at_the_earliest(original: Original, req: Any, new_accepted_len: int = 1) -> None:
    """SGLang checks a run of tokens at once, and a later stop can hide an earlier one."""
    if new_accepted_len <= 1 or req.finished() or req.to_finish:
        original(req, new_accepted_len)
        return
    run = req.output_ids[-new_accepted_len:]
    del req.output_ids[-new_accepted_len:]
    grammar = req.grammar
    for count, token in enumerate(run, 1):
        req.output_ids.append(token)
        req.grammar = grammar if count == len(run) else None  # It has read the whole run.
        original(req, 1)
        if req.finished() and req.finished_len is None:
            req.finished_len = len(req.output_ids)


def _report(original: Original, controller: Any, state: dict[str, Any]) -> None:
    """Adds our shape and forward counts to /server_info."""
    original(controller, state)
    state["lilicorr"] = controller.scheduler.draft_worker.report()


_SRT = "sglang.srt."
HOOKS: Hooks = {
    **admission.HOOKS,
    **attention.HOOKS,
    _SRT + "configs.model_config.ModelConfig.__init__": _override_only_the_target,
    _SRT + "model_executor.model_runner.configure_aux_hidden_state_capture": tap,
    _SRT + "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": _widen_rows,
    _SRT + "speculative.spec_utils.spec_need_hidden_states": _relay_no_hidden_states,
    _SRT + "speculative.dflash_utils.validate_dflash_request": _refuse_inexact_requests,
    _SRT + "layers.sampler.Sampler._sample_from_probs": draw_seeded,
    _SRT + "managers.schedule_batch.Req.update_finish_state": _stop_at_the_earliest,
    _SRT + "managers.scheduler_components.internal_state."
    "SchedulerInternalStateController._add_speculative": _report,
}
