"""The backbone's attention in plain torch: each block sees its own sequence before its start."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig, LatentConfig


class Context(NamedTuple):
    """What blocks attend to in one sequence."""

    rows: Tensor  # [T, H]
    positions: Tensor  # [T], rising
    keys: list[Tensor]  # [T, kv heads, D] for each layer
    values: list[Tensor]


class _Attention(nn.Module):
    """A subclass makes the queries, keys and values, and has `o_proj`."""

    o_proj: nn.Linear

    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._index, self._kv_heads, self._size = index, kv_heads, size
        self._is_neox, self._value_scale = config.rope_is_neox_style, config.attention_value_scale
        self._window = config.sliding_window if index in config.sliding_layers else None
        self._causal = self._window is not None if config.is_causal is None else config.is_causal
        self.g_proj = nn.Linear(width, config.gate_size, bias=False) if config.gating else None
        sinks = nn.Parameter(torch.zeros(heads)) if config.attention_sinks else None
        self.attention_sink_bias = sinks

    @abstractmethod
    def queries(self, x: Tensor, turns: Tensor) -> Tensor:
        """[..., heads, D], with the softmax's scale."""

    @abstractmethod
    def keys_and_values(self, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, x: Tensor, turns: Tensor, contexts: Sequence[Context], starts: Sequence[Tensor]
    ) -> Tensor:
        q = self.queries(x, turns).unflatten(2, (self._kv_heads, -1))
        k, v = self.keys_and_values(x, turns)
        # Indices: block a, rows b and c, key-value head h, its query head g, context row t.
        row = torch.arange(x.shape[1], device=x.device)
        back = row[:, None, None] - row
        unseen = (back >= (self._window or len(row))) | ((back < 0) & self._causal)
        inner = torch.einsum("abhgd,achd->habgc", q, k).masked_fill(unseen, -torch.inf)
        if self.attention_sink_bias is not None:
            sinks = self.attention_sink_bias.view(self._kv_heads, 1, 1, -1, 1)
            inner = torch.cat([inner, sinks.expand(*inner.shape[:-1], 1)], dim=-1)
        counts = [len(start) for start in starts]
        from_context, inner_weights = [], []
        for context, start, queries, own in zip(
            contexts, starts, q.split(counts), inner.split(counts, dim=1), strict=True
        ):
            back = (start[:, None] - context.positions)[:, None, None]
            unseen = back <= 0
            if self._window:
                unseen = unseen | (back + row[:, None, None] >= self._window)
            outer = torch.einsum("abhgd,thd->habgt", queries, context.keys[self._index])
            weights = torch.cat([outer + torch.where(unseen, -torch.inf, 0.0), own], -1).softmax(-1)
            outer, own = weights.split([outer.shape[-1], own.shape[-1]], dim=-1)
            values = context.values[self._index]
            from_context.append(torch.einsum("habgt,thd->abhgd", outer, values))
            inner_weights.append(own[..., : len(row)])
        from_block = torch.einsum("habgc,achd->abhgd", torch.cat(inner_weights, dim=1), v)
        mixed = torch.cat(from_context) + from_block
        if self.g_proj is not None:
            mixed = mixed * F.softplus(self.g_proj(x)).view(*mixed.shape[:-1], -1)
        return self.o_proj(mixed.flatten(2))

    def _rotate(self, x: Tensor, turns: Tensor) -> Tensor:
        """The result has each pair's halves apart in either style, alike in queries and keys."""
        (cos, sin), size = turns, 2 * turns.shape[-1]
        turned, still = x[..., :size], x[..., size:]
        low, high = turned.chunk(2, -1) if self._is_neox else (turned[..., ::2], turned[..., 1::2])
        return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)


class GroupedAttention(_Attention):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__(config, index)
        width, size, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * size, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * size, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias)
        self.q_norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(size, config.rms_norm_eps)

    def queries(self, x: Tensor, turns: Tensor) -> Tensor:
        q = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self._size)).float())
        return self._rotate(q, turns) * self._size**-0.5

    def keys_and_values(self, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (p(x).unflatten(-1, (-1, self._size)) for p in (self.k_proj, self.v_proj))
        return self._rotate(self.k_norm(keys.float()), turns), values * self._value_scale


class LatentAttention(_Attention):
    """Each head's key and value are expanded from the latent vector, which serving never does."""

    def __init__(self, config: DrafterConfig, latent: LatentConfig, index: int) -> None:
        super().__init__(config, index)
        width, heads, eps = config.hidden_size, config.num_attention_heads, config.rms_norm_eps
        self._latent, rank, yarn = latent, latent.kv_lora_rank, config.rope_scaling or {}
        gain = 1 + 0.1 * yarn.get("mscale_all_dim", 0) * math.log(max(yarn.get("factor", 1), 1))
        self._scale = gain**2 * self._size**-0.5
        if latent.q_lora_rank is None:
            self.q_proj = nn.Linear(width, heads * self._size, bias=False)
        else:
            self.q_a_proj = nn.Linear(width, latent.q_lora_rank, bias=False)
            self.q_a_layernorm = nn.RMSNorm(latent.q_lora_rank, eps)
            self.q_b_proj = nn.Linear(latent.q_lora_rank, heads * self._size, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, rank + latent.qk_rope_head_dim, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(rank, eps)
        expanded = heads * (latent.qk_nope_head_dim + latent.v_head_dim)
        self.kv_b_proj = nn.Linear(rank, expanded, bias=False)
        self.o_proj = nn.Linear(heads * latent.v_head_dim, width, bias=False)

    def queries(self, x: Tensor, turns: Tensor) -> Tensor:
        if self._latent.q_lora_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x).float()))
        q = q.unflatten(-1, (-1, self._size)).float().roll(self._latent.qk_rope_head_dim, -1)
        return self._rotate(q, turns) * self._scale

    def keys_and_values(self, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        rank, still = self._latent.kv_lora_rank, self._latent.qk_nope_head_dim
        both = self.kv_a_proj_with_mqa(x).float()
        heads = self.kv_b_proj(self.kv_a_layernorm(both[..., :rank]))
        heads = heads.unflatten(-1, (self._kv_heads, -1))
        turned = both[..., None, rank:].expand(*heads.shape[:-1], -1)
        return self._rotate(torch.cat([turned, heads[..., :still]], -1), turns), heads[..., still:]


def attention_of(config: DrafterConfig, index: int) -> GroupedAttention | LatentAttention:
    if config.latent is None:
        return GroupedAttention(config, index)
    return LatentAttention(config, config.latent, index)
