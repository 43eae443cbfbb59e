"""Batched generation that records all that training needs, so the target runs only once.

Rows are never padded. All advance in step from the shortest prompt's end, and a row that is still
inside its prompt is fed its own next token. That needs no mask, so it is right for sliding windows
and recurrent layers too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sglang_lilicorr.hf_target.kv_cache import is_plain, preallocate
from sglang_lilicorr.hf_target.model import Target

TEACHER_TOP_K = 32
LOOP_TOKENS = 32
"""An answer ends once it repeats this many of its own tokens: a loop teaches nothing more."""


@dataclass(frozen=True)
class Answer:
    """A prompt and its continuation. Row t of `top_*` is the distribution token t came from."""

    tokens: torch.Tensor  # [T]
    start: int  # the first token that the target wrote
    aux_hidden: torch.Tensor  # [T, layers * H]; the last row is zero
    top_ids: torch.Tensor  # [T, k]; zero inside the prompt
    top_log_probs: torch.Tensor  # [T, k]
    positions: torch.Tensor | None = None  # [T], if some of the prompt is left out


class _Row:
    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens, self.start = list(prompt), len(prompt)
        self.seen: set[tuple[int, ...]] = set()

    def is_looping(self) -> bool:
        if len(self.tokens) - self.start < LOOP_TOKENS:
            return False
        tail = tuple(self.tokens[-LOOP_TOKENS:])
        looping = tail in self.seen
        self.seen.add(tail)
        return looping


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
    """Continue each prompt.

    `on_step` gets the number of new tokens and a function that gives the answers so far. It returns
    False to stop early.
    """
    rows = [_Row(prompt) for prompt in prompts]
    length = min(row.start for row in rows)
    capacity = min(max(row.start for row in rows) + max_new_tokens, target.max_length)
    logits, first_aux, cache = _prefill(target, [p[:length] for p in prompts], layer_ids, capacity)
    top_k = min(top_k, logits.shape[-1])
    aux_hidden = torch.zeros(len(rows), capacity, first_aux.shape[-1], dtype=torch.bfloat16)
    top_ids = torch.zeros(len(rows), capacity, top_k, dtype=torch.int32)
    top_log_probs = torch.zeros(len(rows), capacity, top_k, dtype=torch.float16)
    aux_hidden[:, :length] = first_aux

    def so_far() -> list[Answer]:
        return [
            Answer(
                torch.tensor(row.tokens),
                row.start,
                *(part[index, : len(row.tokens)] for part in (aux_hidden, top_ids, top_log_probs)),
            )
            for index, row in enumerate(rows)
        ]

    live = list(range(len(rows)))
    while True:
        log_probs, ids = (part.cpu() for part in logits.log_softmax(-1).topk(top_k))
        picks = ids[:, 0]
        if temperature > 0:
            ranks = torch.multinomial((log_probs / temperature).softmax(-1), 1, generator=generator)
            picks = ids.gather(1, ranks)[:, 0]
        written, ended = 0, set()
        for place, (index, token) in enumerate(zip(live, picks.tolist(), strict=True)):
            row = rows[index]
            if length < row.start:
                continue
            row.tokens.append(token)
            top_ids[index, length], top_log_probs[index, length] = ids[place], log_probs[place]
            written += 1
            full = length + 1 >= min(row.start + max_new_tokens, capacity)
            if full or token in target.stop_tokens or row.is_looping():
                ended.add(place)
        if not on_step(written, so_far) or len(ended) == len(live):
            break
        if ended:
            kept = _fill_gaps(len(live), ended)
            live = [live[place] for place in kept]
            if cache is not None:
                cache.reorder_cache(torch.tensor(kept, device=target.device))
        first = 0 if cache is None else length
        fed = torch.tensor([rows[i].tokens[first : length + 1] for i in live], device=target.device)
        logits, new_aux, cache = target.forward(fed, layer_ids, cache)
        aux_hidden[live, length] = new_aux[:, -1].to("cpu", aux_hidden.dtype)
        length += 1
    return so_far()


def _prefill(
    target: Target, heads: list[Sequence[int]], layer_ids: Sequence[int], capacity: int
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Run equally long `heads`, and their shared opening (the system prompt) only once."""
    tokens = torch.tensor(heads, device=target.device)
    shared = int((tokens == tokens[0]).all(0)[:-1].cumprod(0).sum())
    if shared:
        _, opening, cache = target.forward(tokens[:1, :shared], layer_ids)
        if is_plain(cache):
            preallocate(cache, len(heads), capacity)
            logits, aux_hidden, cache = target.forward(tokens[:, shared:], layer_ids, cache)
            return logits, torch.cat([opening.expand(len(heads), -1, -1), aux_hidden], dim=1), cache
    logits, aux_hidden, cache = target.forward(tokens, layer_ids)
    if is_plain(cache):
        preallocate(cache, len(heads), capacity)
    return logits, aux_hidden, cache


def _fill_gaps(count: int, ended: set[int]) -> list[int]:
    """The places that stay, ordered so that as few as possible move."""
    size = count - len(ended)
    spare = (place for place in range(size, count) if place not in ended)
    return [next(spare) if place in ended else place for place in range(size)]
