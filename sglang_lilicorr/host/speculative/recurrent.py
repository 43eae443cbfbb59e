"""Sends a verify's recurrent layers through our kernels.

SGLang's kernels store a whole recurrent state for each node. Ours store only a small *trace* of
each node, from which the commit replays the accepted path.
"""

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    Mamba2AttnBackend,
    MambaAttnBackendBase,
)
from sglang.srt.layers.attention.linear.short_conv_backend import ShortConvMetadata
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.lfm2 import Lfm2ShortConv
from sglang.srt.runtime_context import get_buffer, get_spec
from torch import Tensor

from sglang_lilicorr.host.attention.mask import ancestors
from sglang_lilicorr.host.compat.installed import pools
from sglang_lilicorr.host.launch.config import process_config
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.convolution import Filter, convolve_tree
from sglang_lilicorr.kernels.recurrence import RecurrenceInputs, RecurrenceParams, Trace, scan_tree
from sglang_lilicorr.kernels.state_commit import StatePool, with_traces

_OWN_VERIFY = "SGLang verifies a tree without a state for each node."


def state_pool(pool: HybridReqToTokenPool, target: ModelConfig | None = None) -> StatePool:
    """Return SGLang's recurrent states with our traces. The first call must give the `target`."""

    def allocate() -> StatePool:
        cache = pool.mamba_pool.mamba_cache
        nodes = len(pool.req_to_token) * process_config().shape.width
        return _traced(cache.conv[0], cache.temporal, nodes, target)

    return get_buffer("lilicorr_state_pool", allocate)


def traced_bytes(target: ModelConfig, nodes: int) -> int:
    """Return the bytes that the traces of `nodes` nodes take on one rank."""
    params = mambaish_config(target).mamba2_cache_params
    layers = len(params.layers)
    shape = params.shape
    windows = torch.empty(layers, 1, *shape.conv[0], dtype=params.dtype.conv, device="meta")
    pool = _traced(windows, windows.new_empty(layers, 1, *shape.temporal), nodes, target)
    return sum(part.nbytes for part in (pool.inputs, *pool.trace))


def _traced(windows: Tensor, states: Tensor, nodes: int, target: ModelConfig) -> StatePool:
    """Add traces to SGLang's states, and to its `windows`, which hold the convolutions' inputs.

    Our kernels want a window as [channels, taps - 1]. For KDA, SGLang stores the transpose.
    """
    is_kda = mambaish_config(target).mamba2_cache_params.is_kda
    return with_traces(windows.mT if is_kda else windows, states, nodes, by_channel=is_kda)


class _TreeLayer:
    """Runs our kernels on one layer's part of the state pool, for one verify."""

    def __init__(self, backend: AttentionBackend, layer_id: int, slots: Tensor, width: int) -> None:
        pool = backend.req_to_token_pool
        self._pool = state_pool(pool)
        self._index = pools.state_index(backend, layer_id)
        self._slots = slots
        self._ancestors = ancestors(pool, len(slots), width)

    @classmethod
    def of(cls, backend: MambaAttnBackendBase, layer_id: int, batch: ForwardBatch) -> "_TreeLayer":
        slots = backend.forward_metadata.mamba_cache_indices
        return cls(backend, layer_id, slots, batch.spec_info.draft_token_num)

    def convolve(self, inputs: Tensor, taps: Filter) -> Tensor:
        windows = self._pool.windows[self._index]
        kept_inputs = self._pool.inputs[self._index]
        return convolve_tree(inputs, taps, self._ancestors, windows, self._slots, kept_inputs)

    def scan(self, tokens: RecurrenceInputs, params: RecurrenceParams) -> Tensor:
        states = self._pool.states[self._index]
        trace = Trace(*(part[self._index] for part in self._pool.trace))
        return scan_tree(tokens, params, self._ancestors, states, self._slots, trace)


@patch(
    "layers.attention.linear.gdn_backend.GDNAttnBackend.forward_extend",
    "layers.attention.linear.kda_backend.KDAAttnBackend.forward_extend",
    remove_when=_OWN_VERIFY,
)
def _verify_delta_rule(
    original: Original,
    backend: MambaAttnBackendBase,
    layer: RadixLinearAttention,
    forward_batch: ForwardBatch,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    **kwargs: object,
) -> Tensor:
    """SGLang's gated-delta and KDA kernels write a whole state for each node."""
    if not forward_batch.forward_mode.is_target_verify():
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **kwargs)
    tree_layer = _TreeLayer.of(backend, layer.layer_id, forward_batch)
    heads = layer.num_v_heads
    taps = Filter(layer.conv_weights, layer.bias, bool(layer.activation))
    mixed = tree_layer.convolve(mixed_qkv, taps)
    q, k, v = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=1)
    q, k = (x.unflatten(1, (-1, layer.head_k_dim)) for x in (q, k))
    steps = a.reshape(len(mixed), heads, -1)
    gates = b.reshape(len(mixed), heads)
    tokens = RecurrenceInputs(q, k, v.unflatten(1, (heads, -1)), steps, gates)
    params = RecurrenceParams(layer.A_log, layer.dt_bias, floor=layer.lower_bound)
    return tree_layer.scan(tokens, params).unsqueeze(0)


@patch(
    "layers.attention.hybrid_linear_attn_backend.Mamba2AttnBackend.forward", remove_when=_OWN_VERIFY
)
def _verify_mamba2(
    original: Original,
    backend: Mamba2AttnBackend,
    mixer: MambaMixer2,
    hidden_states: Tensor,
    output: Tensor | None,
    layer_id: int,
    forward_batch: ForwardBatch,
    **kwargs: object,
) -> Tensor:
    """SGLang's Mamba2 kernel writes a whole state for each node, and misplaces it at low widths."""
    if not forward_batch.forward_mode.is_target_verify():
        return original(backend, mixer, hidden_states, output, layer_id, forward_batch, **kwargs)
    tree_layer = _TreeLayer.of(backend, layer_id, forward_batch)
    heads = len(mixer.A)
    weights = mixer.conv1d.weight.flatten(1)
    inner = heads * mixer.head_dim
    gate, inputs, steps = mixer.in_proj(hidden_states)[0].split([inner, len(weights), heads], dim=1)
    mixed = tree_layer.convolve(inputs, Filter(weights, mixer.conv1d.bias, bool(mixer.activation)))
    k, q = mixed[:, inner:].unflatten(1, (2, -1, mixer.ssm_state_size)).unbind(1)
    v = mixed[:, :inner].unflatten(1, (heads, -1))
    tokens = RecurrenceInputs(q, k, v, steps.unsqueeze(2), None)
    outputs = tree_layer.scan(tokens, RecurrenceParams(mixer.A, mixer.dt_bias, skip=mixer.D))
    result, _ = mixer.out_proj(mixer.norm(outputs.flatten(1), gate))
    return result if output is None else output[: len(result)].copy_(result)


@patch("models.lfm2.shortconv_target_verify", remove_when="SGLang's LFM2 can verify a tree.")
def _verify_short_convolution(
    _original: Original,
    conv: Lfm2ShortConv,
    inputs: Tensor,
    metadata: ShortConvMetadata,
    width: int,
    _family: str,
) -> Tensor:
    """SGLang would run LFM2's short convolution over a tree as if it were a chain."""
    tree_layer = _TreeLayer(get_attn_backend(), conv.layer_idx, metadata.cache_indices, width)
    return tree_layer.convolve(inputs, Filter(conv.conv_weight, conv.conv_bias, has_silu=False))


@patch(
    "mem_cache.kv_cache_configurator._pd_prefill_skips_mamba_spec_state", remove_when=_OWN_VERIFY
)
def _keep_no_state_for_each_node(_original: Original) -> bool:
    """SGLang allocates a recurrent state for each node, which our kernels do not use.

    It skips those states on a server that only prefills, so we give that server's answer.
    """
    return True


@patch("layers.attention.attention_registry.attn_backend_wrapper", remove_when=_OWN_VERIFY)
def _prepare_no_links(
    original: Original, runner: ModelRunner, attention: AttentionBackend
) -> AttentionBackend:
    """For a tree, SGLang's recurrent backends want links between the nodes, or refuse to start.

    Our kernels read the tree mask instead, so we build those backends as for a chain.
    """
    with get_spec().override(speculative_eagle_topk=1):
        backend = original(runner, attention)
    if not runner.is_draft_worker:
        pools.keep_no_accept_lengths(backend.linear_attn_backend)
    return backend
