"""Generates answers in batches, and records all that training needs from the target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.prefill import prefill
from sglang_lilicorr.kernels.top_k import top_k as top_k_of

TEACHER_TOP_K = 32
"""This many of the target's likeliest tokens are kept at each position, for distillation."""
LOOP_TOKENS = 32
"""An answer ends once it repeats this many of its own tokens: a loop teaches nothing more."""


@dataclass(frozen=True)
class Answer:
    """Holds a prompt and its continuation, T tokens in all, with what training learns from."""

    tokens: torch.Tensor
    """[T]."""
    start: int
    """The position of the answer's first token."""
    aux_hidden: torch.Tensor
    """[T, layers * H]. The last row is zero, since the target never read the last token."""
    top_ids: torch.Tensor
    """[T, k]: row t has the likeliest tokens for position t. It is zero inside the prompt."""
    top_log_probs: torch.Tensor
    """[T, k]: their log-probabilities."""
    positions: torch.Tensor | None = None
    """[T]: each token's position, if a part of the prompt has been left out."""
    is_given: bool = False
    """True if the answer came with the prompt, and the target has only read it."""


class _Row:
    """Holds the tokens of one sequence of the batch while it is being generated."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt)
        self.start = len(prompt)
        self._seen_tails: set[tuple[int, ...]] = set()

    def is_looping(self) -> bool:
        """Call this once after each new token, since it remembers the tails that it has seen."""
        if len(self.tokens) - self.start < LOOP_TOKENS:
            return False
        tail = tuple(self.tokens[-LOOP_TOKENS:])
        is_repeat = tail in self._seen_tails
        self._seen_tails.add(tail)
        return is_repeat


@torch.no_grad()
def generate(
    target: Target,
    prompts: Sequence[Sequence[int]],
    layer_ids: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int = TEACHER_TOP_K,
    generator: torch.Generator | None = None,
    on_step: Callable[[int, Callable[[], list[Answer]]], bool] = lambda written, so_far: True,
) -> list[Answer]:
    """Continue each prompt, and record the outputs of the layers `layer_ids`.

    After each step, `on_step` gets the number of new tokens and a function that returns the answers
    so far. It returns False to stop early.
    """
    rows = [_Row(prompt) for prompt in prompts]
    # A prompt's last token is left to the first step, so that every row's logits come from there.
    prefilled, cache = prefill(target, [row.tokens[:-1] for row in rows], layer_ids, max_new_tokens)
    # For each place in the model's batch, this is the position of the token that it reads next.
    positions = torch.tensor([len(hidden) for hidden in prefilled])
    padding = positions.max() - positions
    is_padded = bool(padding.any())

    capacity = max(row.start for row in rows) + max_new_tokens
    width = len(layer_ids) * target.config.hidden_size
    top_k = min(top_k, len(target.lm_head))
    aux_hidden = torch.zeros(len(rows), capacity, width, dtype=torch.bfloat16)
    top_ids = torch.zeros(len(rows), capacity, top_k, dtype=torch.int32)
    top_log_probs = torch.zeros(len(rows), capacity, top_k, dtype=torch.float16)
    for index, hidden in enumerate(prefilled):
        aux_hidden[index, : len(hidden)] = hidden
    del prefilled

    def answers_so_far() -> list[Answer]:
        return [
            Answer(
                tokens=torch.tensor(row.tokens),
                start=row.start,
                aux_hidden=aux_hidden[index, : len(row.tokens)],
                top_ids=top_ids[index, : len(row.tokens)],
                top_log_probs=top_log_probs[index, : len(row.tokens)],
            )
            for index, row in enumerate(rows)
        ]

    running = list(range(len(rows)))  # For each place in the model's batch, its index in `rows`.
    while True:
        # A model without a cache reads everything again.
        inputs = [
            rows[index].tokens[0 if cache is None else position : position + 1]
            for index, position in zip(running, positions.tolist(), strict=True)
        ]
        logits, new_hidden, cache = target.forward(
            torch.tensor(inputs, device=target.device),
            layer_ids,
            cache,
            padding[running].to(target.device) if is_padded else None,
        )
        aux_hidden[running, positions] = new_hidden[:, -1].to("cpu", aux_hidden.dtype)
        positions += 1

        log_probs, ids = likeliest(logits[:, 0], top_k)
        next_tokens = _sample(log_probs, ids, temperature, generator)
        written = 0
        finished_places = set()
        for place, position in enumerate(positions.tolist()):
            index = running[place]
            row = rows[index]
            if position < row.start:  # The prefill has left a part of this row's prompt.
                continue
            row.tokens.append(next_tokens[place])
            top_ids[index, position] = ids[place]
            top_log_probs[index, position] = log_probs[place]
            written += 1
            is_full = position + 1 >= min(row.start + max_new_tokens, target.max_length)
            if is_full or row.tokens[-1] in target.stop_tokens or row.is_looping():
                finished_places.add(place)
        if not on_step(written, answers_so_far) or len(finished_places) == len(running):
            return answers_so_far()

        if finished_places:
            kept_places = _remaining_places(len(running), finished_places)
            running = [running[place] for place in kept_places]
            positions = positions[kept_places]
            if cache is not None:
                cache.reorder_cache(torch.tensor(kept_places, device=target.device))


def likeliest(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-probabilities and the ids of each row's likeliest tokens, on the CPU."""
    best = top_k_of(logits, min(count, logits.shape[-1]))
    return (best.logits - best.log_partition).cpu(), best.tokens.cpu()


def _sample(
    log_probs: torch.Tensor,
    ids: torch.Tensor,
    temperature: float,
    generator: torch.Generator | None,
) -> list[int]:
    """Draw a token for each row from its likeliest `ids`, which are sorted best first."""
    if temperature > 0:
        ranks = torch.multinomial((log_probs / temperature).softmax(-1), 1, generator=generator)
        return ids.gather(1, ranks)[:, 0].tolist()
    return ids[:, 0].tolist()


def _remaining_places(count: int, finished: set[int]) -> list[int]:
    """Return the unfinished places of a batch, ordered so that as few rows as possible move."""
    new_count = count - len(finished)
    from_the_end = (place for place in range(new_count, count) if place not in finished)
    return [next(from_the_end) if place in finished else place for place in range(new_count)]
