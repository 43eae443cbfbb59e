"""Has the target read a batch of prompts, and leaves one KV cache from which all rows decode."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from sglang_lilicorr.hf_target.kv_cache import PreallocatedLayer, is_full_attention
from sglang_lilicorr.hf_target.model import Target

_TOKENS_PER_FORWARD = {"cpu": 1024, "cuda": 8192}
"""On a CPU, a larger forward is no faster, since its activations no longer fit the caches."""
_LEAST_SHARED = 1 / 4
"""Reusing a shared prefix needs a slower, masked attention. It pays from this share of a row."""


class Prefilled(NamedTuple):
    """Holds what the target has read of each row. Shorter rows are padded on the left."""

    aux_hidden: list[Tensor]
    """For each row, [the tokens that were read, layers * H]."""
    cache: Cache | None


def prefill(
    target: Target, texts: Sequence[list[int]], layer_ids: Sequence[int], room: int
) -> Prefilled:
    """Read each text in one pass, into a cache with `room` for more tokens in each row.

    A window or a recurrent state cannot be moved into a padded row. So a target that has one
    reads only as far as the shortest text, and the caller must feed it the rest.
    """
    shortest = min(map(len, texts))
    if not shortest:
        width = len(layer_ids) * target.config.hidden_size
        return Prefilled([torch.empty(0, width)] * len(texts), None)
    # What the texts share, such as a system prompt, is read only once.
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    shared_length = min(len(list(shared)), shortest - 1)
    first_tokens = padded(target, [texts[0][: max(shared_length, 1)]])
    _, shared_hidden, shared_cache = target.forward(first_tokens, layer_ids)
    if not (target.takes_padding and is_full_attention(shared_cache)):
        tokens = padded(target, [text[:shortest] for text in texts])
        _, hidden, cache = target.forward(tokens, layer_ids)
        return Prefilled(list(hidden), cache)

    assert shared_cache is not None
    longest = max(map(len, texts))
    layers = [
        PreallocatedLayer(layer, len(texts), longest, longest + room)
        for layer in shared_cache.layers
    ]
    aux_hidden = [torch.empty(0)] * len(texts)
    for rows in groups_by_length(target, texts):
        is_shared = shared_length >= _LEAST_SHARED * len(texts[rows[-1]])
        skipped = shared_length if is_shared else 0
        cache = None
        if is_shared:
            cache = copy.deepcopy(shared_cache)
            cache.batch_repeat_interleave(len(rows))
        tokens = padded(target, [texts[row][skipped:] for row in rows])
        _, hidden, cache = target.forward(tokens, layer_ids, cache)
        assert cache is not None
        for place, row in enumerate(rows):
            length = len(texts[row])
            aux_hidden[row] = torch.cat([shared_hidden[0, :skipped], hidden[place]])[:length]
            for layer, filled in zip(layers, cache.layers, strict=True):
                layer.copy_row(row, filled, place, length)
    shared_cache.layers[:] = layers
    return Prefilled(aux_hidden, shared_cache)


def groups_by_length(target: Target, texts: Sequence[list[int]]) -> Iterator[list[int]]:
    """Yield the indices of texts that can share a forward, from the shortest to the longest."""
    limit = _TOKENS_PER_FORWARD.get(target.device.type, _TOKENS_PER_FORWARD["cuda"])
    group: list[int] = []
    for index in sorted(range(len(texts)), key=lambda index: len(texts[index])):
        if group and (len(group) + 1) * len(texts[index]) > limit:
            yield group
            group = []
        group.append(index)
    yield group


def padded(target: Target, texts: Sequence[list[int]]) -> Tensor:
    """Pad texts on the right, which a causal model's earlier positions never see."""
    return pad_sequence([torch.tensor(text) for text in texts], batch_first=True).to(target.device)
