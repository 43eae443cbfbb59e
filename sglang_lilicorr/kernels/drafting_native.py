"""Launches the C++ kernels of `cpp/drafting.h`: lookup, tree growth and acceptance on a CPU."""

import torch
from torch import Tensor

from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.lookup_triton import UNLIKELY
from sglang_lilicorr.kernels.tree_triton import IMPOSSIBLE


def find_native(
    slot_tokens: Tensor, slot_table: Tensor, rows: Tensor, lengths: Tensor, reach: int, longest: int
) -> tuple[Tensor, Tensor]:
    """Return the fields of `tree.lookup.find`'s result."""
    requests = len(rows)
    tokens = native.output((requests, reach), torch.long)
    matched = native.output((requests,), torch.long)
    table = slot_table.int()
    inputs = native.longs(slot_tokens), table, native.longs(rows), native.longs(lengths)
    sizes = requests, reach, longest, len(slot_tokens), *table.shape, table.stride(0)
    native.launch("find", None, tokens, matched, *inputs, *sizes)
    return tokens, matched


def graft_native(
    lattice: tuple[Tensor, Tensor], match: tuple[Tensor, Tensor], weights: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """Return the fields of `tree.lookup.graft`'s result."""
    tokens, log_probs = lattice
    requests, slots, topk = tokens.shape
    reach = match[0].shape[1]
    grafted = (
        native.output((requests, reach, topk + 1), torch.long),
        native.output((requests, reach, topk + 1, topk + 1), torch.float32),
    )
    inputs = native.longs(tokens), log_probs.float().contiguous(), *map(native.longs, match)
    sizes = requests, slots, reach, topk
    native.launch("graft", None, *grafted, *inputs, *sizes, *map(float, weights), UNLIKELY)
    return grafted


def grow_native(
    bonus_tokens: Tensor, candidates: Tensor, log_probs: Tensor, width: int, fanout: int
) -> tuple[Tensor, ...]:
    """Return the fields of `tree.growth.grow`'s result."""
    requests = len(bonus_tokens)
    tokens, parents, depths = (native.output((requests, width), torch.long) for _ in range(3))
    ancestors = native.output((requests, width, width), torch.bool)
    tree = tokens, parents, depths, ancestors
    inputs = native.longs(bonus_tokens), native.longs(candidates), log_probs.float().contiguous()
    native.launch("grow", None, *tree, *inputs, *candidates.shape, width, fanout, IMPOSSIBLE)
    return tree


def accept_native(
    tokens: Tensor, parents: Tensor, target_tokens: Tensor, slots: Tensor, starts: Tensor
) -> tuple[Tensor, ...]:
    """Return the fields of `tree.accept.accept`'s result."""
    requests, width = target_tokens.shape
    nodes, new_tokens, sources = (native.output((requests, width), torch.long) for _ in range(3))
    lengths = native.output((requests,), torch.int32)
    ends, last_nodes, bonus_tokens = (native.output((requests,), torch.long) for _ in range(3))
    result = nodes, new_tokens, sources, lengths, ends, last_nodes, bonus_tokens
    inputs = tokens[:, :width], parents[:, :width], target_tokens, slots, starts
    native.launch("accept", None, *result, *map(native.longs, inputs), requests, width)
    return result
