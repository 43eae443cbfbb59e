"""Generates answers in batches and records all that training needs, so the target runs only once.

Rows are never padded. All advance in step from the end of the shortest prompt, and a row that is
still inside its prompt is fed its own next token. That needs no attention mask, so it is also
right for sliding windows and recurrent layers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import Cache

from sglang_lilicorr.hf_target.kv_cache import is_full_attention, preallocate
from sglang_lilicorr.hf_target.model import Target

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
    """The position of the first token that the target wrote."""
    aux_hidden: torch.Tensor
    """[T, layers * H]. The last row is zero, since the target never read the last token."""
    top_ids: torch.Tensor
    """[T, k]: row t has the likeliest tokens for position t. It is zero inside the prompt."""
    top_log_probs: torch.Tensor
    """[T, k]: their log-probabilities."""
    positions: torch.Tensor | None = None
    """[T]: each token's position, if a part of the prompt has been left out."""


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
    position = min(row.start for row in rows)
    capacity = min(max(row.start for row in rows) + max_new_tokens, target.max_length)
    prefixes = [prompt[:position] for prompt in prompts]
    logits, prefix_hidden, cache = _prefill(target, prefixes, layer_ids, capacity)

    top_k = min(top_k, logits.shape[-1])
    aux_hidden = torch.zeros(len(rows), capacity, prefix_hidden.shape[-1], dtype=torch.bfloat16)
    top_ids = torch.zeros(len(rows), capacity, top_k, dtype=torch.int32)
    top_log_probs = torch.zeros(len(rows), capacity, top_k, dtype=torch.float16)
    aux_hidden[:, :position] = prefix_hidden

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
        log_probs, ids = (part.cpu() for part in logits.log_softmax(-1).topk(top_k))
        next_tokens = _sample(log_probs, ids, temperature, generator)
        written = 0
        finished_places = set()
        for place, (index, token) in enumerate(zip(running, next_tokens, strict=True)):
            row = rows[index]
            if position < row.start:  # This row's next token still comes from its prompt.
                continue
            row.tokens.append(token)
            top_ids[index, position] = ids[place]
            top_log_probs[index, position] = log_probs[place]
            written += 1
            is_full = position + 1 >= min(row.start + max_new_tokens, capacity)
            if is_full or token in target.stop_tokens or row.is_looping():
                finished_places.add(place)
        if not on_step(written, answers_so_far) or len(finished_places) == len(running):
            return answers_so_far()

        if finished_places:
            kept_places = _remaining_places(len(running), finished_places)
            running = [running[place] for place in kept_places]
            if cache is not None:
                cache.reorder_cache(torch.tensor(kept_places, device=target.device))
        first = 0 if cache is None else position  # A model without a cache reads everything again.
        inputs = [rows[index].tokens[first : position + 1] for index in running]
        input_ids = torch.tensor(inputs, device=target.device)
        logits, new_hidden, cache = target.forward(input_ids, layer_ids, cache)
        aux_hidden[running, position] = new_hidden[:, -1].to("cpu", aux_hidden.dtype)
        position += 1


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


def _prefill(
    target: Target, prefixes: list[Sequence[int]], layer_ids: Sequence[int], capacity: int
) -> tuple[torch.Tensor, torch.Tensor, Cache | None]:
    """Run prefixes of equal length. What they share, such as a system prompt, runs only once."""
    tokens = torch.tensor(prefixes, device=target.device)
    # The last position never counts as shared, since each row needs logits of its own.
    is_common = (tokens == tokens[0]).all(0)[:-1]
    shared_length = int(is_common.cumprod(0).sum())
    if shared_length:
        _, shared_hidden, cache = target.forward(tokens[:1, :shared_length], layer_ids)
        if is_full_attention(cache):  # Only such a cache is copied from one row to all.
            preallocate(cache, len(prefixes), capacity)
            logits, rest_hidden, cache = target.forward(tokens[:, shared_length:], layer_ids, cache)
            shared_hidden = shared_hidden.expand(len(prefixes), -1, -1)
            return logits, torch.cat([shared_hidden, rest_hidden], dim=1), cache
    logits, aux_hidden, cache = target.forward(tokens, layer_ids)
    if is_full_attention(cache):
        preallocate(cache, len(prefixes), capacity)
    return logits, aux_hidden, cache


def _remaining_places(count: int, finished: set[int]) -> list[int]:
    """Return the unfinished places of a batch, ordered so that as few rows as possible move."""
    new_count = count - len(finished)
    from_the_end = (place for place in range(new_count, count) if place not in finished)
    return [next(from_the_end) if place in finished else place for place in range(new_count)]
