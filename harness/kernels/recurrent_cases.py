"""Random trees in recurrent layers, and checks of our kernels on them. Torch alone."""

from typing import NamedTuple

import torch
from torch.testing import assert_close

from sglang_lilicorr.kernels import convolution, recurrence, state_commit
from sglang_lilicorr.kernels.recurrence import RecurrenceInputs, RecurrenceParams, Trace
from sglang_lilicorr.tree.growth import ancestors_of

KINDS = "gated delta", "KDA", "KDA with a floor", "Mamba2"


class Sizes(NamedTuple):
    key_heads: int = 2
    heads: int = 4
    key_dim: int = 24
    value_dim: int = 20
    layers: int = 2
    dtype: torch.dtype = torch.float32

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


QWEN35_27B = Sizes(16, 48, 128, 128, 48, torch.bfloat16)
NEMOTRON = Sizes(8, 64, 128, 64, 23, torch.bfloat16)
KIMI_LINEAR = Sizes(32, 32, 128, 128, 20, torch.bfloat16)


def state_bytes(sizes, requests, width):
    """What a verify needs, counted on meta tensors: a state for each node, and our trace.

    Ours has a row for padding besides.
    """
    layers, heads = sizes.layers, sizes.heads
    windows = torch.empty(layers, 1, sizes.channels, 3, dtype=sizes.dtype, device="meta")
    states = torch.empty(layers, 1, heads, sizes.value_dim, sizes.key_dim, device="meta")
    pool = state_commit.with_traces(windows, states, (requests + 1) * width, sizes == KIMI_LINEAR)
    return requests * width * states.nbytes, sum(x.nbytes for x in (pool.inputs, *pool.trace))


class Case:
    """Every layer gets the same inputs, and has states of its own."""

    def __init__(self, kind, requests, width, sizes=Sizes(), taps=4):  # noqa: B008
        key_heads, heads, key_dim, value_dim, layers, dtype = sizes
        nodes, steps = requests * width, key_dim if "KDA" in kind else 1
        self.parents = (torch.rand(requests, width) ** 0.3 * torch.arange(width)).long()
        self.ancestors = ancestors_of(self.parents, width).byte()
        self.slots = torch.arange(requests, 0, -1).int()
        self.inputs = torch.randn(nodes, sizes.channels + 16, dtype=dtype)[:, :-16]
        self.filter = convolution.Filter(
            torch.randn(sizes.channels, taps, dtype=dtype),
            torch.randn(sizes.channels, dtype=dtype) if kind == "Mamba2" else None,
            has_silu=taps == 4,
        )
        q, k, v = self.inputs.split([*[key_heads * key_dim] * 2, heads * value_dim], 1)
        self.tokens = RecurrenceInputs(
            *(x.unflatten(1, (-1, key_dim)) for x in (q, k)),
            v.unflatten(1, (heads, -1)),
            torch.randn(nodes, heads, steps, dtype=dtype) * 3,
            None if kind == "Mamba2" else torch.randn(nodes, heads, dtype=dtype),
        )
        rates, bias = torch.randn(heads) * 2, torch.randn(heads * steps)
        self.rule = RecurrenceParams(rates, bias, floor=-5.0 if "floor" in kind else None)
        if kind == "Mamba2":
            self.rule = RecurrenceParams(-rates.exp(), bias, skip=torch.randn(heads))
        windows = torch.randn(layers, 2 * requests + 1, taps - 1, sizes.channels, dtype=dtype).mT
        states = torch.randn(layers, 2 * requests + 1, heads, value_dim, key_dim)
        windows = windows if "KDA" in kind else windows.contiguous()
        self.pool = state_commit.with_traces(windows, states, nodes, "KDA" in kind)

    def scan(self, function=recurrence.scan_tree, layer=0):
        trace = Trace(*(part[layer] for part in self.pool.trace))
        place = self.ancestors, self.pool.states[layer], self.slots, trace
        return function(self.tokens, self.rule, *place)

    def convolve(self, function=convolution.convolve_tree, layer=0):
        place = self.ancestors, self.pool.windows[layer], self.slots, self.pool.inputs[layer]
        return function(self.inputs, self.filter, *place)

    def path(self, request, node):
        return self.ancestors[request, node].nonzero()[:, 0]

    def path_arguments(self, starts, interval=4):
        """Along each tree's last node's path, with checkpoints in the upper slots."""
        requests, width = self.parents.shape
        paths = [self.path(request, width - 1) for request in range(requests)]
        nodes = torch.stack([torch.nn.functional.pad(p, (0, width - len(p))) for p in paths])
        slots = state_commit.StateSlots(self.slots, self.slots.long() + requests, interval)
        return slots, nodes, starts, starts + torch.tensor([*map(len, paths)])

    def commit(self, function, starts):
        function(self.pool, *self.path_arguments(starts))

    def by_sglang(self):
        """The same scan in SGLang's kernels, as a function. It keeps a state for each node."""
        from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent as delta
        from sglang.kernels.ops.mamba.triton_ops.mamba_ssm import selective_state_update

        (requests, width), states = self.parents.shape, self.pool.states[0]
        q, k, v, steps, gates = self.tokens
        common = {
            "disable_state_update": True,
            "intermediate_states_buffer": states.new_empty(requests, width, *states.shape[1:]),
            "intermediate_state_indices": torch.arange(requests).int(),
            "cache_steps": width,
            "retrieve_parent_token": self.parents.int(),
        }
        if gates is None:
            x, dt, b, c = (t.unflatten(0, (requests, width)) for t in (v, steps.expand_as(v), k, q))
            rates, bias, skip = (t[:, None].expand(v.shape[1:]) for t in self.rule[:3])
            given = states, x, dt, rates[..., None].expand(states.shape[1:]), b, c, skip
            output = x.new_empty(x.shape)
            common |= {"dt_bias": bias, "dt_softplus": True, "state_batch_indices": self.slots}
            return lambda: (selective_state_update(*given, out=output, **common), output)[1]
        gating = self.rule.rates, steps.flatten(1), self.rule.step_bias, 1.0, 20.0
        given = *gating, q[None], k[None], v[None], gates, states, self.slots
        common |= {"cu_seqlens": (torch.arange(requests + 1) * width).int()}
        common |= {"is_kda": steps.shape[2] > 1, "lower_bound": self.rule.floor}
        update = delta.fused_sigmoid_gating_delta_rule_update
        return lambda: update(*given, use_qk_l2norm_in_kernel=True, **common)


def check_against_twins(kind, requests, width, sizes=Sizes(), taps=4):  # noqa: B008
    """Our kernels, on a GPU or under the interpreter."""
    torch.manual_seed(0)
    ours = Case(kind, requests, width, sizes, taps)
    torch.manual_seed(0)
    twin = Case(kind, requests, width, sizes, taps)
    slack = {"atol": 1e-3, "rtol": 1e-3 if sizes.dtype == torch.float32 else 2e-2}
    for layer in range(sizes.layers if width > 1 else 0):
        assert_close(ours.scan(layer=layer), twin.scan(recurrence.scan_tree_torch, layer), **slack)
        expected = twin.convolve(convolution.convolve_tree_torch, layer)
        assert_close(ours.convolve(layer=layer), expected, **slack)
    starts = torch.arange(requests) + 2
    ours.commit(state_commit.commit_states, starts)
    twin.commit(state_commit.commit_states_torch, starts)
    assert_close(ours.pool, twin.pool, atol=1e-3, rtol=1e-3)


def check_against_sglang(kind, sizes):
    torch.manual_seed(0)
    case = Case(kind, 2, 6, sizes)
    ours = case.scan()
    assert_close(ours, case.by_sglang()().reshape(ours.shape), atol=1e-3, rtol=1e-3)
