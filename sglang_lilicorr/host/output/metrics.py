"""Acceptance figures and metrics that count returned tokens, and the drafts that were proposed.

The last token that a step returns counts as the target's own, and the others as correct drafts.
The proposed drafts travel in SGLang's count of block accepts, which only its ragged verify uses.
"""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler_components.metrics_reporter import SchedulerMetricsReporter
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.speculative.switch import speculates


def count_step(
    reporter: SchedulerMetricsReporter,
    result: GenerationBatchResult,
    reqs: list[Req],
    runs: list[list[int]],
) -> None:
    result.num_block_accept_tokens = 0
    for req, run in zip(reqs, runs, strict=True):
        if run:
            proposed = (result.speculative_num_draft_tokens - 1) * speculates(req)
            result.num_block_accept_tokens += proposed
            req.spec_verify_ct += 1
            req.spec_num_correct_drafts += len(run) - 1
            req.spec_num_block_accept_tokens += proposed
            req.update_spec_correct_drafts_histogram(len(run) - 1)
    idle = runs.count([])
    result.num_correct_drafts_per_req_cpu = [max(len(run) - 1, 0) for run in runs]
    # SGLang adds a token and a verify for every row, also for those that returned nothing.
    result.num_correct_drafts = sum(result.num_correct_drafts_per_req_cpu) - idle
    reporter.spec_num_correct_drafts += idle
    reporter.spec_num_forward_ct -= idle


@patch(
    "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter.report_decode_stats",
    remove_when="SGLang counts the drafts that each step proposed.",
)
def _at_the_mean_width(
    original: Original,
    reporter: SchedulerMetricsReporter,
    *args: object,
    **kwargs: object,
) -> None:
    """SGLang's acceptance rate assumes one width, and that some request was verified."""
    if reporter.forward_ct_decode % reporter.decode_log_interval:
        original(reporter, *args, **kwargs)
        return
    stand_in = int(reporter.spec_num_forward_ct == 0)
    reporter.spec_num_forward_ct += stand_in
    width = 1 + reporter.spec_num_block_accept_tokens / reporter.spec_num_forward_ct
    with get_spec().override(speculative_num_draft_tokens=width):
        original(reporter, *args, **kwargs)
    if reporter.spec_num_forward_ct:  # This rank does not report.
        reporter.spec_num_forward_ct -= stand_in
    else:
        reporter.spec_total_num_forward_ct -= stand_in
