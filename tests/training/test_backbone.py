"""The batched backbone against the definition, computed one block and one row at a time."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sglang_lilicorr.checkpoint.tensors import expected_shapes
from sglang_lilicorr.hf_target.geometry import TargetSummary, choose_config
from sglang_lilicorr.training.drafter import Drafter
from tests.training.tiny import tiny_target


def by_definition(config, weights, aux_hidden, embeds, anchor):
    size, rows = config.head_dim, len(embeds)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def heads(x, name, first):
        x = norm(linear(x, f"{name}_proj").view(len(x), -1, size), f"{name}_norm")
        speeds = config.rope_theta ** -(torch.arange(0, size, 2) / size)
        turns = torch.exp(1j * (first + torch.arange(len(x)))[:, None, None] * speeds)
        return torch.complex(*x.chunk(2, -1)) * turns

    def convolve(x, source, name, side):
        if not config.conv_kernel_size:
            return x
        offsets = linear(source, f"{name}.kernel_projection")
        offsets = offsets.view(rows, 2, config.conv_kernel_size, -1)[:, side]
        kernels = offsets.repeat_interleave(config.conv_group_size, -1)
        kernels = kernels + weights[f"{name}.base_kernel"][side]
        reach = [range(min(row + 1, config.conv_kernel_size)) for row in range(rows)]
        return torch.stack([sum(kernels[r, t] * x[r - t] for t in reach[r]) for r in range(rows)])

    context, x = norm(linear(aux_hidden[:anchor], "fc"), "hidden_norm"), embeds
    for index in range(config.num_hidden_layers):
        layer, sliding = f"layers.{index}", index in config.sliding_layers
        normed = norm(x, f"{layer}.input_layernorm")
        block = convolve(normed, normed, f"{layer}.attention_conv", 0)
        both, group = torch.cat([context, block]), config.num_attention_heads // 2
        q, k = heads(block, f"{layer}.self_attn.q", anchor), heads(both, f"{layer}.self_attn.k", 0)
        v = linear(both, f"{layer}.self_attn.v_proj").view(len(both), -1, size)
        k, v, mixed = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), []
        for row in range(rows):
            low = max(0, anchor + row + 1 - config.sliding_window) if sliding else 0
            causal = sliding if config.is_causal is None else config.is_causal
            seen = slice(low, anchor + row + 1 if causal else None)
            odds = ((q[row] * k[seen].conj()).real.sum(-1) / size**0.5).exp()
            sink = weights.get(f"{layer}.self_attn.attention_sink_bias", torch.tensor(-torch.inf))
            mixed.append(((odds / (odds.sum(0) + sink.exp()))[..., None] * v[seen]).sum(0))
        out = linear(torch.stack(mixed).flatten(1), f"{layer}.self_attn.o_proj")
        x = x + convolve(out, normed, f"{layer}.attention_conv", 1)
        normed = norm(x, f"{layer}.post_attention_layernorm")
        block = convolve(normed, normed, f"{layer}.mlp_conv", 0)
        inner = F.silu(linear(block, f"{layer}.mlp.gate_proj"))
        out = linear(inner * linear(block, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
        x = x + convolve(out, normed, f"{layer}.mlp_conv", 1)
    return norm(x, "norm")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"conv_kernel_size": 3, "conv_group_size": 8},
        {"is_causal": True, "attention_bias": True, "attention_sinks": True},
        {"is_causal": None, "sliding_layers": (1,), "sliding_window": 6},
        {"is_causal": False, "sliding_layers": (0, 1), "sliding_window": 6},
    ],
    ids=str,
)
def test_blocks_over_several_sequences_match_the_definition(changes):
    target = tiny_target()
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = replace(choose_config(TargetSummary.of(target), None, None, False), **shape, **changes)
    weights = {name: 0.3 * torch.randn(size) for name, size in expected_shapes(config).items()}
    drafter = Drafter(config, target, weights)
    assert drafter.public_tensors().keys() == weights.keys()
    aux_hidden = [torch.randn(length, weights["fc.weight"].shape[1]) for length in (12, 7)]
    anchors, embeds = [torch.tensor([11, 1, 6]), torch.tensor([4])], torch.randn(4, 8, 32)

    found = drafter.backbone(embeds, [drafter.context(rows) for rows in aux_hidden], anchors)

    blocks = [
        (rows, at) for rows, some in zip(aux_hidden, anchors, strict=True) for at in some.tolist()
    ]
    for index, (rows, at) in enumerate(blocks):
        expected = by_definition(config, weights, rows, embeds[index], at)
        torch.testing.assert_close(found[index], expected, atol=1e-4, rtol=1e-4)
