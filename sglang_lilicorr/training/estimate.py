"""Says before a run what its budget will buy, from a few seconds of timing on this machine."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from accelerate import PartialState
from rich.filesize import decimal

from sglang_lilicorr.data.given_answers import split_answer
from sglang_lilicorr.hf_target.generate import TEACHER_TOP_K, Answer, generate
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training import self_prompts
from sglang_lilicorr.training.answers import MAX_PROMPT_TOKENS
from sglang_lilicorr.training.batches import ANCHORS
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.shards import Cost, list_entries, write_shard
from sglang_lilicorr.training.spool import Spool
from sglang_lilicorr.training.step import SAMPLES_PER_STEP, Stepper

FOR_SCALE = (
    "For scale: our drafter for SmolLM2-135M took 950,000 answer tokens and 3,600 steps. A larger "
    "target's takes far more."
)
_SAMPLED_PROMPTS = 128
_USUAL_ANSWER_SHARE = 2 / 3
"""Answers are taken to have this share of --max-new-tokens."""
_TIMED_ROWS = {"cpu": 32}
_TIMED_STEPS = 3
_TIMED_PROMPT_TOKENS = 128
_TEACHER_BYTES = 200
_STATE_BYTES_PER_PARAMETER = 50
"""The weights and the optimiser's state take about half of this, and a save briefly keeps two."""


class Answering(NamedTuple):
    """Describes an average prompt, and what it takes to have it answered."""

    prompt_tokens: float
    answer_tokens: float
    seconds: float
    prompts: float
    """How many prompts there are, which is infinite if the target writes them all."""


def time_answering(
    target: Target, layer_ids: Sequence[int], spool: Spool, settings: Settings
) -> Answering:
    read_seconds, write_seconds = _time_target(target, layer_ids, settings.batch_size)
    sampled = [split_answer(conversation) for conversation in spool.read(0, _SAMPLED_PROMPTS)]
    lengths = [len(target.encode(prompt)) for prompt, _ in sampled]
    users_tokens = mean([length for length in lengths if length <= MAX_PROMPT_TOKENS] or [0])
    users_share = 1 - settings.written_share
    written_tokens = settings.written_share * self_prompts.MAX_TOKENS
    prompt_tokens = users_share * users_tokens + written_tokens

    answer_tokens = _USUAL_ANSWER_SHARE * settings.max_new_tokens
    has_answer = mean([answer is not None for _, answer in sampled] or [0])
    given_tokens = answer_tokens * users_share * has_answer * settings.given_answers
    seconds = (prompt_tokens + given_tokens) * read_seconds
    seconds += (written_tokens + answer_tokens - given_tokens) * write_seconds
    prompts = len(spool) / users_share if len(spool) else math.inf
    return Answering(prompt_tokens, answer_tokens, seconds / PartialState().num_processes, prompts)


def time_step(drafter: Drafter, prompt_tokens: float, answer_tokens: float) -> float:
    """Return the seconds of one training step, timed on a made-up answer of these lengths."""
    config = drafter.config
    start = max(1, round(prompt_tokens))
    length = start + max(2, round(answer_tokens))
    tokens = torch.randint(config.vocab_size, (length,))
    aux_hidden = torch.randn(length, drafter.backbone.fc.in_features, dtype=torch.bfloat16)
    top_ids = tokens[:, None].repeat(1, TEACHER_TOP_K).int()
    answer = Answer(tokens, start, aux_hidden, top_ids, -torch.rand(top_ids.shape).half())
    with tempfile.TemporaryDirectory() as folder:
        write_shard(Path(folder, "made-up.safetensors"), [answer], Cost())
        return Stepper(drafter, list_entries(Path(folder)), 0.0, seed=0).estimate_seconds()


def describe_budget(
    answering: Answering, step_seconds: float, drafter: Drafter, settings: Settings
) -> str:
    prompts = min(
        answering.prompts,
        (settings.tokens or math.inf) / answering.answer_tokens,
        DATA_SHARE * settings.seconds / answering.seconds,
    )
    tokens = prompts * answering.answer_tokens
    data_seconds = prompts * answering.seconds
    steps = min(
        (settings.seconds - data_seconds) / step_seconds,
        settings.epochs * tokens / (ANCHORS * SAMPLES_PER_STEP),
    )
    minutes = (data_seconds + steps * step_seconds) / 60

    bytes_per_token = 2 * drafter.backbone.fc.in_features + _TEACHER_BYTES
    needed = prompts * (answering.prompt_tokens + answering.answer_tokens) * bytes_per_token
    limit = " The prompts run out first." if prompts == answering.prompts else ""
    return (
        f"On this machine, expect about {_roughly(tokens)} answer tokens and {_roughly(steps)} "
        f"training steps, in {_roughly(minutes)} min.{limit} "
        f"{describe_disk(needed, drafter, settings.output)}\n{FOR_SCALE}"
    )


def describe_server_budget(step_seconds: float, drafter: Drafter, settings: Settings) -> str:
    """A server's speed depends on its load, so only the budget's limits are given for answers."""
    limits = [f"up to {settings.tokens:,} tokens"] if settings.tokens else []
    steps = settings.epochs * (settings.tokens or math.inf) / (ANCHORS * SAMPLES_PER_STEP)
    if settings.seconds < math.inf:
        limits.append(f"for up to {_roughly(DATA_SHARE * settings.seconds / 60)} min")
        steps = min(steps, (1 - DATA_SHARE) * settings.seconds / step_seconds)
    return (
        f"The server will write {' and '.join(limits)}, within its recording's cap. On this "
        f"machine, expect about {_roughly(steps)} training steps. "
        f"{describe_disk(0, drafter, settings.output)}\n{FOR_SCALE}"
    )


def describe_disk(answer_bytes: float, drafter: Drafter, output: Path) -> str:
    parameters = sum(tensor.numel() for tensor in drafter.parameters() if tensor.requires_grad)
    needed = int(answer_bytes + _STATE_BYTES_PER_PARAMETER * parameters)
    existing = next(path for path in (output, *output.resolve().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    warning = " Free some space, or lower the budget." if needed > free else ""
    return f"The run needs about {decimal(needed)} of disk, and {decimal(free)} are free.{warning}"


def _time_target(target: Target, layer_ids: Sequence[int], batch_size: int) -> tuple[float, float]:
    """Return the seconds that the target takes to read one token, and to write one."""
    rows = min(batch_size, _TIMED_ROWS.get(target.device.type, batch_size))
    clock = [time.monotonic()]
    written = []

    def on_step(tokens: int, _so_far: object) -> bool:
        clock.append(time.monotonic())
        written.append(tokens)
        return True

    prompts = torch.randint(len(target.lm_head), (rows, 2)).tolist()
    generate(target, prompts, layer_ids, _TIMED_STEPS, on_step=on_step)
    steps = zip(pairwise(clock), written, strict=True)
    write_seconds = min((end - begin) / tokens for (begin, end), tokens in steps)

    length = min(_TIMED_PROMPT_TOKENS, target.max_length)
    text = torch.randint(len(target.lm_head), (1, length), device=target.device)
    began = time.monotonic()
    target.forward(text, layer_ids)[0].cpu()  # The copy waits for a GPU.
    return (time.monotonic() - began) / length, write_seconds


def _roughly(value: float) -> str:
    """Round up to a whole number, and then to two digits."""
    return f"{float(f'{math.ceil(value):.2g}'):,.0f}"
