"""A whole run: the target writes answers, the drafter trains on them and is exported."""

from __future__ import annotations

import math
from contextlib import nullcontext
from datetime import timedelta
from itertools import chain

import torch
from accelerate import PartialState

from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.data import read_prompts
from sglang_lilicorr.target.model import Target
from sglang_lilicorr.target.servable import is_servable
from sglang_lilicorr.training.answers import AnswerWriter, skipped_prompts, stage_cost
from sglang_lilicorr.training.batches import hold_out
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.geometry import choose_config
from sglang_lilicorr.training.initialise import initialise
from sglang_lilicorr.training.loop import Trainer
from sglang_lilicorr.training.report import Report, plot
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.shards import Cost, list_entries
from sglang_lilicorr.training.spool import Spool
from sglang_lilicorr.training.state import History
from sglang_lilicorr.training.step import Stepper

# A process with no prompts left waits for the others to finish their pools.
_PATIENCE = timedelta(days=1)


def train(settings: Settings) -> History:
    """Run or resume. Under torchrun or `accelerate launch`, every process calls this."""
    group = PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)
    report, folder = Report(quiet=not group.is_main_process), RunFolder(settings.output)
    with folder.claimed() if group.is_main_process else nullcontext():
        if group.is_main_process and not folder.continues(settings):
            sources = (read_prompts(source, settings.prompt_field) for source in settings.prompts)
            Spool.write(folder.spool, chain.from_iterable(sources))
        init_config, tensors = load_drafter(settings.init) if settings.init else (None, None)
        target = Target.load(settings.model_path, group.device, settings.trust_remote_code)
        config = choose_config(target, init_config, settings.block_size, settings.convolutions)
        if group.is_main_process:
            folder.bind_models(config, target.fingerprint())
        if not is_servable(target.architecture):
            report.say(
                f"Warning: SGLang hands out no hidden states of {target.architecture}, so it will "
                "not serve this drafter. Stop now, unless the drafter is for another engine."
            )
        group.wait_for_everyone()

        if not folder.state.exists():  # The data is closed once training has been saved.
            _write_answers(settings, target, config.target_layer_ids, folder, report)
        group.wait_for_everyone()
        data = stage_cost(folder.work)
        report.say(f"The target has written {data.tokens:,} answer tokens.")
        if skipped := skipped_prompts(folder.work):
            report.say(f"{skipped:,} prompts were too long and were left out.")
        entries, held_out = hold_out(list_entries(folder.shards))

        torch.manual_seed(settings.seed)
        drafter = Drafter(config, target, tensors)
        initialise(drafter, target, entries[:: len(entries) // 64 + 1], fresh=init_config is None)
        del target, tensors  # The drafter keeps only the embedding and the LM head.
        rate = settings.learning_rate or _learning_rate(config.hidden_size, bool(settings.init))
        stepper = Stepper(drafter, entries, rate, settings.seed)
        trainer = Trainer(stepper, held_out, folder.state, report)
        seconds = settings.seconds - min(data.seconds, DATA_SHARE * settings.seconds)
        trainer.run(seconds, settings.epochs, measure_first=bool(init_config and init_config.head))

        history = trainer.history
        if group.is_main_process:
            export_drafter(folder.path, config, drafter.public_tensors())
            plot(history, folder.path / "training.png")
        report.say(
            f"Wrote {folder.path}: {history.acceptance[-1][1]:.3f} tokens per verify after "
            f"{history.steps:,} steps ({history.samples / stepper.samples.per_epoch:.2f} epochs). "
            f"CPU time: {data.cpu_seconds:,.0f} s on answers, {history.cpu_seconds:,.0f} s on "
            "training."
        )
        group.wait_for_everyone()
    group.destroy_process_group()
    return history


def _write_answers(
    settings: Settings,
    target: Target,
    layer_ids: tuple[int, ...],
    folder: RunFolder,
    report: Report,
) -> None:
    group, spool = PartialState(), Spool(folder.spool, settings.seed)
    rank, world = group.process_index, group.num_processes
    seconds, tokens = DATA_SHARE * settings.seconds, settings.tokens or math.inf
    with report.bar("Writing answers") as update:

        def keep_going(cost: Cost) -> bool:
            done = max(cost.seconds / seconds, cost.tokens / tokens)
            update(done, f"{cost.tokens:,} tokens")
            return done < 1

        AnswerWriter(target, spool, settings, layer_ids, folder.work, rank, world).run(keep_going)


def _learning_rate(width: int, adapting: bool) -> float:
    """2e-3 at a width of 576, falling with the width; less for weights that are already good."""
    return min(2e-3 * (576 / width) ** 0.75, 5e-3) * (0.5 if adapting else 1)
