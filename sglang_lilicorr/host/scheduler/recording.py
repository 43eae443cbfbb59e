"""This patch tells the recorder when to look for requests that have ended."""

from sglang.srt.managers.scheduler import Scheduler

from sglang_lilicorr.host.patching import Original, patch


@patch(
    "managers.scheduler.Scheduler.process_batch_result",
    remove_when="SGLang tells the worker of every request that ends.",
)
def _end_transcripts(
    original: Original, scheduler: Scheduler, *args: object, **kwargs: object
) -> None:
    """SGLang tells the worker only of requests that finish in a decode step."""
    original(scheduler, *args, **kwargs)
    if (recorder := scheduler.draft_worker.step.recorder) is not None:
        recorder.end_finished()
