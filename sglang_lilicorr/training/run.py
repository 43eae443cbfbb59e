"""Runs `lilicorr train`: the target writes answers, and a drafter is trained on them."""

from __future__ import annotations

import math
import shlex
from datetime import timedelta
from itertools import chain

import torch
from accelerate import PartialState
from transformers import PreTrainedTokenizerBase

from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.data import Conversation, ReadOptions, chat, read_prompts
from sglang_lilicorr.data.messages import RAW
from sglang_lilicorr.hf_target.geometry import TargetSummary, choose_config
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.servable import is_servable
from sglang_lilicorr.training.answers import AnswerWriter, skipped_prompts, stage_cost
from sglang_lilicorr.training.batches import hold_out
from sglang_lilicorr.training.disk import explaining_a_full_disk
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.initialise import initialise
from sglang_lilicorr.training.loop import Trainer
from sglang_lilicorr.training.plot import plot
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.shards import Cost, Entry, list_entries
from sglang_lilicorr.training.spool import Spool
from sglang_lilicorr.training.state import History
from sglang_lilicorr.training.step import Stepper, learning_rate

_BARRIER_TIMEOUT = timedelta(days=1)
"""It is long because a process with no prompts left waits for the others to finish their pools."""
_INITIALISATION_ANSWERS = 64
"""At most this many answers, evenly spaced, are read to initialise the drafter."""
_BLANK: Conversation = [{"role": "user", "content": "[text left out]"}]


def train(settings: Settings, report: Report | None = None) -> History:
    """Run or resume. Under torchrun or `accelerate launch`, every process calls this."""
    assert settings.model_path is not None
    group = PartialState(cpu=not torch.cuda.is_available(), timeout=_BARRIER_TIMEOUT)
    report = report or Report(quiet=not group.is_main_process)
    folder = RunFolder(settings.output)
    # Only the first process takes the folder's lock, which it holds for all of them.
    with folder.claimed() if group.is_main_process else explaining_a_full_disk(folder.path):
        if group.is_main_process:
            spool_prompts(settings, folder, report)
        report.doing("Loading the target")
        init_config, tensors = load_drafter(settings.init) if settings.init else (None, None)
        target = Target.load(settings.model_path, group.device, settings.trust_remote_code)
        summary = TargetSummary.of(target)
        config = choose_config(summary, init_config, settings.block_size, settings.convolutions)
        if group.is_main_process:
            folder.bind_models(config, target.fingerprint())
        if not is_servable(target.architecture):
            report.say(
                f"Warning: SGLang hands out no hidden states of {target.architecture}, so it will "
                "not serve this drafter. Stop now, unless the drafter is for another engine."
            )
        group.wait_for_everyone()

        spool = Spool(folder.spool, settings.seed)
        show_first_prompt(spool, target.tokenizer, report)
        # More answers would change the order of the samples that a saved state has counted.
        if not folder.state.exists():
            _write_answers(settings, target, spool, config.target_layer_ids, folder, report)
        group.wait_for_everyone()
        data_cost = stage_cost(folder.work)
        report.say(f"The target has written {data_cost.tokens:,} answer tokens.")
        if skipped := skipped_prompts(folder.work):
            report.say(f"{skipped:,} prompts were too long and were left out.")
        report.doing("Preparing the drafter")
        entries, held_out = hold_out(list_entries(folder.shards))
        # A prompt that the target wrote itself is no user's text, so a log may show it.
        if not len(spool):
            answer = entries[0].read()
            report.show_prompt(target.tokenizer.decode(answer.tokens[: answer.start]))

        torch.manual_seed(settings.seed)
        drafter = Drafter(config, target, tensors)
        some_entries = entries[:: len(entries) // _INITIALISATION_ANSWERS + 1]
        initialise(drafter, target, some_entries, fresh=init_config is None)
        del target, tensors  # The drafter keeps only the embedding and the LM head.
        was_trained = bool(init_config and init_config.head)
        history = fit(drafter, (entries, held_out), data_cost, settings, report, was_trained)
        say_how_to_serve(settings.model_path, folder, report)
        group.wait_for_everyone()
    group.destroy_process_group()
    return history


def spool_prompts(settings: Settings, folder: RunFolder, report: Report) -> None:
    """Copy the prompts into the run's folder, unless a run that is being resumed has them."""
    report.doing("Reading the prompts")
    if not folder.continues(settings):
        reading = ReadOptions(settings.prompt_field, settings.encoding, report.say)
        sources = (read_prompts(source, reading) for source in settings.prompts)
        Spool.write(folder.spool, chain.from_iterable(sources))
    count = len(Spool(folder.spool, settings.seed))
    report.say(f"Read {count:,} prompts." if count else "The target writes its own prompts.")


def show_first_prompt(spool: Spool, tokenizer: PreTrainedTokenizerBase, report: Report) -> None:
    """Show one prompt as the model sees it, so that a wrong template or field is noticed early.

    Users' text is private. So only the chat template is shown if the output is not a terminal, or
    if the prompt is raw text or tokens, as in a server's request log.
    """
    for prompt in spool.read(0, 1):
        is_shown = report.is_terminal and prompt[0]["role"] != RAW
        report.show_prompt(tokenizer.decode(chat.encode(tokenizer, prompt if is_shown else _BLANK)))


def fit(
    drafter: Drafter,
    answers: tuple[list[Entry], list[Entry]],
    data_cost: Cost,
    settings: Settings,
    report: Report,
    was_trained: bool,
) -> History:
    """Train the drafter for the rest of the budget, and export it.

    `answers` are the training and the held-out ones, and `data_cost` is what writing them took.
    If the drafter and its head were trained before (`was_trained`), they are measured first.
    """
    entries, held_out = answers
    folder = RunFolder(settings.output)
    config = drafter.config
    rate = settings.learning_rate or learning_rate(config.hidden_size, bool(settings.init))
    stepper = Stepper(drafter, entries, rate, settings.seed)
    trainer = Trainer(stepper, held_out, folder.state, report)
    # Training keeps its share of the time even if the data stage has overrun.
    seconds = settings.seconds - min(data_cost.seconds, DATA_SHARE * settings.seconds)
    trainer.run(seconds, settings.epochs, measure_first=was_trained)

    history = trainer.history
    report.doing("Writing the drafter")
    if PartialState().is_main_process:
        export_drafter(folder.staging, config, drafter.public_tensors())
        plot(history, folder.staging / "training.png")
        folder.publish()
    first_step, first_accepted = history.acceptance[0]
    before = f"{first_accepted:.3f} before" if first_step == 0 else "1 without a drafter"
    report.say(
        f"Wrote {folder.path}: {history.acceptance[-1][1]:.3f} tokens per verify after "
        f"{history.steps:,} steps ({history.samples / stepper.samples.per_epoch:.2f} epochs), "
        f"against {before}. CPU time: {data_cost.cpu_seconds:,.0f} s on answers, "
        f"{history.cpu_seconds:,.0f} s on training."
    )
    return history


def say_how_to_serve(model_path: str, folder: RunFolder, report: Report) -> None:
    flags = ["--model-path", model_path, "--speculative-algorithm", "LILICORR"]
    flags += ["--speculative-draft-model-path", str(folder.path)]
    report.say(f"Serve it with: python -m sglang.launch_server {shlex.join(flags)}")


def _write_answers(
    settings: Settings,
    target: Target,
    spool: Spool,
    layer_ids: tuple[int, ...],
    folder: RunFolder,
    report: Report,
) -> None:
    group = PartialState()
    rank = group.process_index
    world = group.num_processes
    seconds = DATA_SHARE * settings.seconds
    tokens = settings.tokens or math.inf
    with report.bar("Writing answers") as update:

        def keep_going(cost: Cost) -> bool:
            done = max(cost.seconds / seconds, cost.tokens / tokens)
            update(done, f"{cost.tokens:,} tokens")
            return done < 1

        AnswerWriter(target, spool, settings, layer_ids, folder.work, rank, world).run(keep_going)
