"""The fields under `lilicorr` in /server_info."""

from sglang.srt.managers.scheduler_components.internal_state import SchedulerInternalStateController

from sglang_lilicorr.host.patching import Original, patch


@patch(
    "managers.scheduler_components.internal_state."
    "SchedulerInternalStateController._add_speculative",
    remove_when="An algorithm can add fields to /server_info.",
)
def _report(
    original: Original, controller: SchedulerInternalStateController, state: dict[str, object]
) -> None:
    """SGLang reports only on its own algorithms."""
    original(controller, state)
    scheduler = controller.scheduler
    if (rules := scheduler.tp_worker.dllm_algorithm) is None:
        state["lilicorr"] = scheduler.draft_worker.report()
    else:
        state["lilicorr"] = rules.report(scheduler.tp_worker.model_runner)
