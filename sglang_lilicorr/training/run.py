"""Runs `lilicorr train`: the target writes answers, and a drafter is trained on them."""

from __future__ import annotations

import math
from datetime import timedelta

import torch
from accelerate import PartialState

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.public import ignored_by_stock
from sglang_lilicorr.hf_target.geometry import TargetSummary, choose_config
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.servable import is_servable
from sglang_lilicorr.kernels.hardware import has_fast_bfloat16
from sglang_lilicorr.training import estimate
from sglang_lilicorr.training.allocator import keep_freed_memory
from sglang_lilicorr.training.answers import AnswerWriter, skipped_prompts, stage_cost
from sglang_lilicorr.training.batches import hold_out
from sglang_lilicorr.training.disk import explaining_a_full_disk
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.fit import fit, say_verdict
from sglang_lilicorr.training.folder import RunFolder, folder_for
from sglang_lilicorr.training.initialise import initialise
from sglang_lilicorr.training.prompts import show_first_prompt, spool_prompts
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.shards import Cost, Entry, list_entries
from sglang_lilicorr.training.spool import Spool
from sglang_lilicorr.training.state import Weights
from sglang_lilicorr.training.verdict import Outcome

_BARRIER_TIMEOUT = timedelta(days=1)
"""It is long because a process with no prompts left waits for the others to finish their pools."""
_NEARLY_SPENT = 0.9
"""The data stage stays over while it has spent this share of its budget.

So a resumed run writes more answers only if its budget has grown by about a tenth. The share is
below 1 because several processes may stop a little early.
"""


def train(settings: Settings, report: Report | None = None) -> Outcome | None:
    """Run or resume. Under torchrun or `accelerate launch`, every process calls this.

    A dry run has no outcome.
    """
    keep_freed_memory()
    group = PartialState(cpu=not torch.cuda.is_available(), timeout=_BARRIER_TIMEOUT)
    report = report or Report(quiet=not group.is_main_process)
    with folder_for(settings) as folder:
        # Only the first process takes the folder's lock, which it holds for all of them.
        owns_folder = group.is_main_process or settings.dry_run
        with folder.claimed() if owns_folder else explaining_a_full_disk(folder.path):
            outcome = _run(settings, folder, owns_folder, report)
            group.wait_for_everyone()
    group.destroy_process_group()
    return outcome


def _run(
    settings: Settings, folder: RunFolder, owns_folder: bool, report: Report
) -> Outcome | None:
    assert settings.model_path is not None
    if owns_folder:
        spool_prompts(settings, folder, report)
    report.doing("Loading the target")
    init, tensors = load_drafter(settings.init) if settings.init else (None, None)
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    target = Target.load(
        settings.model_path, PartialState().device, settings.trust_remote_code, dtype
    )
    config = choose_config(
        TargetSummary.of(target),
        init,
        settings.block_size,
        settings.convolutions,
        settings.head_only,
    )
    if owns_folder:
        folder.bind_models(config, target.fingerprint())
    _warn_of_limits(target, config, report)
    PartialState().wait_for_everyone()

    spool = Spool(folder.spool, settings.seed)
    show_first_prompt(spool, target.tokenizer, report)
    if not folder.state.exists():
        _say_what_the_budget_buys(config, target, spool, settings, report)
    if settings.dry_run:
        return None

    _write_answers(settings, target, spool, config.target_layer_ids, folder, report)
    all_entries = list_entries(folder.shards)
    _describe_answers(all_entries, folder, report)
    report.doing("Preparing the drafter")
    entries, held_out = hold_out(all_entries)
    # A prompt that the target wrote itself is no user's text, so a log may show it.
    if not len(spool):
        answer = entries[0].read()
        report.show_prompt(target.tokenizer.decode(answer.tokens[: answer.start]))

    drafter = _new_drafter(config, target, tensors, settings)
    initialise(drafter, target, entries, init)
    del target, tensors  # The drafter keeps only the embedding and the LM head.
    outcome = fit(drafter, (entries, held_out), stage_cost(folder.work), settings, report)
    say_verdict(outcome, settings.model_path, settings, report)
    return outcome


def _new_drafter(
    config: DrafterConfig, target: Target, tensors: Weights | None, settings: Settings
) -> Drafter:
    torch.manual_seed(settings.seed)
    drafter = Drafter(config, target, tensors)
    drafter.backbone.requires_grad_(not settings.head_only)
    return drafter


def _warn_of_limits(target: Target, config: DrafterConfig, report: Report) -> None:
    if not is_servable(target.architecture):
        report.say(
            f"Warning: SGLang hands out no hidden states of {target.architecture}, so it will "
            "not serve this drafter. Stop now, unless the drafter is for another engine."
        )
    if ignored := ignored_by_stock(config):
        report.say(f"Serve this drafter with LILICORR: stock DFLASH ignores {', '.join(ignored)}.")


def _say_what_the_budget_buys(
    config: DrafterConfig, target: Target, spool: Spool, settings: Settings, report: Report
) -> None:
    report.doing("Timing this machine")
    drafter = _new_drafter(config, target, None, settings)
    answering = estimate.time_answering(target, config.target_layer_ids, spool, settings)
    try:
        step_seconds = estimate.time_step(drafter, answering.prompt_tokens, answering.answer_tokens)
    except torch.OutOfMemoryError:  # Training itself begins only once the target has been freed.
        report.say("There is no estimate, since a training step does not fit beside the target.")
        return
    report.say(estimate.describe_budget(answering, step_seconds, drafter, settings))


def _write_answers(
    settings: Settings,
    target: Target,
    spool: Spool,
    layer_ids: tuple[int, ...],
    folder: RunFolder,
    report: Report,
) -> None:
    """Run the data stage. Once training has begun, only a larger budget reopens it."""
    group = PartialState()

    def share_spent(cost: Cost) -> float:
        seconds = DATA_SHARE * settings.seconds
        return max(cost.seconds / seconds, cost.tokens / (settings.tokens or math.inf))

    is_over = folder.state.exists() and share_spent(stage_cost(folder.work)) > _NEARLY_SPENT
    group.wait_for_everyone()  # All must decide before any of them adds to the cost.
    if is_over:
        return
    with report.bar("Writing answers") as update:

        def keep_going(cost: Cost) -> bool:
            update(share_spent(cost), f"{cost.tokens:,} tokens")
            return share_spent(cost) < 1

        place = group.process_index, group.num_processes
        AnswerWriter(target, spool, settings, layer_ids, folder.work, *place).run(keep_going)
    group.wait_for_everyone()


def _describe_answers(entries: list[Entry], folder: RunFolder, report: Report) -> None:
    given = sum(entry.length - entry.start for entry in entries if entry.is_given)
    written = stage_cost(folder.work).tokens - given
    read = f", and has read {given:,} given ones" if given else ""
    report.say(f"The target has written {written:,} answer tokens{read}.")
    if skipped := skipped_prompts(folder.work):
        report.say(f"{skipped:,} prompts were too long and were left out.")
