"""Replaces the Triton kernels of SGLang's recurrent layers with torch.

SGLang's backends for these layers run unchanged, and each patch takes the arguments of the kernel
that it replaces. The computations are in `sglang_lilicorr.cpu.recurrent`.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from sglang.kernels.ops.attention.fla.chunk_delta_h import CHUNK_SIZE
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm
from sglang.srt.layers.attention.mamba import causal_conv1d, mamba
from sglang.srt.mem_cache.memory_pool import MambaPool
from torch import Tensor

from sglang_lilicorr.cpu.recurrent import IntermediateStates, convolve, copy_slots, decode, prefill
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.convolution import Filter
from sglang_lilicorr.kernels.recurrence import (
    RecurrenceInputs,
    RecurrenceParams,
    Terms,
    delta_terms,
    terms_of,
)

_IN_TORCH = "SGLang asks the platform for this kernel, or has a version in torch."
_OPS = "sglang.kernels.ops"
_SCATTER = "mamba.mamba_state_scatter_triton."


def _intermediate(states: Tensor | None, rows: Tensor | None) -> IntermediateStates | None:
    """Return where stock DFLASH wants the state after each token, if this is its verify."""
    return None if states is None or rows is None else IntermediateStates(states, rows)


@patch("mamba.causal_conv1d_triton.causal_conv1d_fn", root=_OPS, remove_when=_IN_TORCH)
def _convolve_prompts(
    _original: Original,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | None,
    **_hints: object,
) -> Tensor:
    """SGLang runs a prefill's causal convolution as a Triton kernel."""
    # `x` is [channels, tokens]. The output has that shape, with each token's channels adjacent.
    output = x.new_zeros(x.shape[::-1]).T
    taps = Filter(weight, bias, bool(activation))
    conv_states[cache_indices[~has_initial_state]] = 0
    for slot, (start, end) in zip(cache_indices, pairwise(query_start_loc.tolist()), strict=True):
        output[:, start:end] = convolve(x[None, :, start:end], taps, conv_states, slot[None])[0]
    return output


@patch("mamba.causal_conv1d_triton.causal_conv1d_update", root=_OPS, remove_when=_IN_TORCH)
def _convolve_steps(
    _original: Original,
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    conv_state_indices: Tensor,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    **_hints: object,
) -> Tensor:
    """SGLang runs the causal convolution of a decode or a DFLASH verify as a Triton kernel."""
    intermediate = _intermediate(intermediate_conv_window, intermediate_state_indices)
    taps = Filter(weight, bias, bool(activation))
    if x.ndim == 3:
        return convolve(x, taps, conv_state, conv_state_indices, intermediate)
    return convolve(x.unsqueeze(2), taps, conv_state, conv_state_indices, intermediate).squeeze(2)


@patch(
    "layers.attention.linear.kernels.gdn_triton.TritonGDNKernel.supports_packed_decode",
    "layers.attention.linear.kernels.kda_triton.TritonKDAKernel.supports_packed_decode",
    remove_when=_IN_TORCH,
)
def _decode_unpacked(_is_supported: bool) -> bool:
    """SGLang's packed decode is one more Triton kernel for the delta rule.

    With it off, a decode calls the same function as a DFLASH verify, which we replace.
    """
    return False


@patch(
    "attention.linear.fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update",
    root=_OPS,
    remove_when=_IN_TORCH,
)
def _step_delta_rule(
    _original: Original, *, lower_bound: float | None = None, **kwargs: Tensor
) -> Tensor:
    """SGLang runs the delta rule of a decode or a DFLASH verify as a Triton kernel."""
    q, k, v = (kwargs[name][0] for name in "qkv")
    steps = kwargs["a"].reshape(*v.shape[:2], -1)
    gates = kwargs["b"].reshape(v.shape[:2])
    params = RecurrenceParams(kwargs["A_log"], kwargs["dt_bias"], floor=lower_bound)
    intermediate = _intermediate(
        kwargs.get("intermediate_states_buffer"), kwargs.get("intermediate_state_indices")
    )
    terms = terms_of(RecurrenceInputs(q, k, v, steps, gates), params)
    output = decode(
        terms, kwargs["initial_state_source"], kwargs["initial_state_indices"], intermediate
    )
    return output.to(v.dtype).unsqueeze(0)


@patch("attention.linear.fused_gdn_gating.fused_gdn_gating", root=_OPS, remove_when=_IN_TORCH)
def _gate(
    _original: Original, log_rates: Tensor, a: Tensor, b: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """SGLang computes the gates of a gated-delta prefill with a Triton kernel."""
    log_decay = -log_rates.float().exp() * F.softplus(a.float() + bias.float())
    return log_decay.unsqueeze(0), b.float().sigmoid().unsqueeze(0)


def _prefill_delta_rule(
    terms: Terms, kwargs: dict[str, Tensor]
) -> tuple[Tensor, list[list[Tensor]]]:
    """Return the outputs, and each request's state before each of its chunks.

    Each request's final state is written to its slot in the pool.
    """
    pool = kwargs["initial_state"]
    outputs = []
    chunk_states = []
    spans = pairwise(kwargs["cu_seqlens"].tolist())
    for slot, (start, end) in zip(kwargs["initial_state_indices"].tolist(), spans, strict=True):
        cuts = [*range(start, end, CHUNK_SIZE), end]
        output, states = prefill(terms, cuts, pool[slot].clone())
        pool[slot] = states.pop()
        outputs.append(output)
        chunk_states.append(states)
    return torch.cat(outputs).to(kwargs["v"].dtype).unsqueeze(0), chunk_states


@patch("attention.fla.chunk.chunk_gated_delta_rule", root=_OPS, remove_when=_IN_TORCH)
def _prefill_gated_delta(_original: Original, **kwargs: Tensor) -> tuple[Tensor, None, Tensor]:
    """SGLang runs a gated-delta prefill as Triton kernels."""
    q, k, v, g, beta = (kwargs[name][0] for name in ("q", "k", "v", "g", "beta"))
    terms = delta_terms(q, k, v, g.unsqueeze(2), beta)
    output, chunk_states = _prefill_delta_rule(terms, kwargs)
    all_states = torch.cat([torch.stack(states) for states in chunk_states])
    return output, None, all_states.unsqueeze(0)


@patch("attention.fla.kda.chunk_kda", root=_OPS, remove_when=_IN_TORCH)
def _prefill_kda(
    _original: Original, *, lower_bound: float | None, **kwargs: Tensor
) -> Tensor | tuple[Tensor, None]:
    """SGLang runs a KDA prefill as Triton kernels."""
    tokens = RecurrenceInputs(*(kwargs[name][0] for name in ("q", "k", "v", "g", "beta")))
    terms = terms_of(
        tokens, RecurrenceParams(kwargs["A_log"], kwargs["dt_bias"], floor=lower_bound)
    )
    output, chunk_states = _prefill_delta_rule(terms, kwargs)
    if kwargs["track_state"] is not None:
        # KDA hands the prefix cache its states in a separate buffer.
        for request, chunk in enumerate(kwargs["track_chunk_idx"].tolist()):
            kwargs["track_state"][request] = chunk_states[request][chunk]
    return (output, None) if kwargs["output_intermediate_states"] else output


@patch("mamba.triton_ops.mamba_chunk_scan_combined", root=_OPS, remove_when=_IN_TORCH)
def _prefill_mamba2(
    _original: Original, *tensors: Tensor, chunk_size: int, **kwargs: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """SGLang runs a Mamba2 prefill as Triton kernels."""
    # All but the rates have a leading batch dimension of 1.
    (x,), (dt,), rates, (keys,), (queries,) = tensors
    terms = terms_of(
        RecurrenceInputs(queries, keys, x, dt.unsqueeze(2), None),
        RecurrenceParams(rates, kwargs["dt_bias"]),
    )
    # SGLang wants the states at three sets of token offsets: those that the prefix cache tracks,
    # the requests' ends, and the chunks' starts, which lie on one grid over the whole batch.
    tracked = [] if kwargs["track_end_locs"] is None else kwargs["track_end_locs"].tolist()
    bounds = kwargs["cu_seqlens"].tolist()
    grid = range(0, len(x), chunk_size)
    empty = torch.zeros(*x.shape[1:], keys.shape[2])
    state_at = {0: empty}
    for request, (start, end) in enumerate(pairwise(bounds)):
        cuts = sorted({cut for cut in (*bounds, *grid, *tracked) if start <= cut <= end})
        initial = empty if kwargs["initial_states"] is None else kwargs["initial_states"][request]
        output, states = prefill(terms, cuts, initial)
        kwargs["out"][0, start:end] = output + kwargs["D"].unsqueeze(1) * x[start:end]
        state_at.update(zip(cuts[1:], states[1:], strict=True))

    def states_at(cuts: range | list[int]) -> Tensor:
        return torch.stack([state_at[cut] for cut in cuts]).to(kwargs["state_dtype"])

    tracked_states = states_at(tracked).unsqueeze(0) if tracked else None
    return states_at(grid).unsqueeze(0), states_at(bounds[1:]), tracked_states


@patch("mamba.triton_ops.selective_state_update", root=_OPS, remove_when=_IN_TORCH)
def _step_mamba2(_original: Original, states: Tensor, *tensors: Tensor, **kwargs: Tensor) -> None:
    """SGLang runs Mamba2's decode and its DFLASH verify as a Triton kernel."""
    x, dt, rates, keys, queries, skip = tensors
    x, dt, keys, queries = (part.flatten(0, -3) for part in (x, dt, keys, queries))
    # The rates, the bias and `dt` have one value for each head, which SGLang has broadcast.
    params = RecurrenceParams(rates[:, 0, 0], kwargs["dt_bias"][:, 0])
    terms = terms_of(RecurrenceInputs(queries, keys, x, dt[..., :1], None), params)
    intermediate = _intermediate(
        kwargs.get("intermediate_states_buffer"), kwargs.get("intermediate_state_indices")
    )
    output = decode(terms, states, kwargs["state_batch_indices"], intermediate) + skip * x
    kwargs["out"].copy_(output.view_as(kwargs["out"]))


@patch(
    "layers.attention.mamba.mamba.MambaMixer2.forward",
    remove_when="SGLang imports Mamba2's convolutions on every platform.",
)
def _name_convolutions(original: Original, *args: object, **kwargs: object) -> object:
    """SGLang imports Mamba2's convolution functions only on the devices that it knows."""
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        convolution = vars(causal_conv1d)[f"_{name}_triton"]
        vars(mamba)[name] = convolution
        vars(mamba)[f"{name}_triton"] = convolution
    return original(*args, **kwargs)


@patch(
    _SCATTER + "track_mamba_states_if_needed",
    _SCATTER + "track_mamba_states_all_layers",
    root=_OPS,
    remove_when=_IN_TORCH,
)
def _checkpoint(
    _original: Original,
    windows: Tensor,
    states: Tensor,
    slots: Tensor,
    is_due: Tensor,
    checkpoints: Tensor,
    requests: int,
    **_hints: object,
) -> None:
    """SGLang copies recurrent states to the prefix cache's slots with a Triton kernel."""
    has_layer_dimension = windows.ndim == 4
    pools = [windows, states] if has_layer_dimension else [windows[None], states[None]]
    copy_slots(pools, slots[:requests], checkpoints, is_due)


@patch(_SCATTER + "scatter_mamba_states_after_mtp_verify", root=_OPS, remove_when=_IN_TORCH)
def _commit_stocks_chain(
    _original: Original,
    cache: MambaPool.SpeculativeState,
    slots: Tensor,
    last_nodes: Tensor,
    checkpoints: Tensor | None,
    tracked_nodes: Tensor | None,
    **_hints: object,
) -> None:
    """After a DFLASH verify, SGLang commits the accepted token's state with a Triton kernel."""
    pools = [cache.temporal, *cache.conv]
    per_token_pools = [cache.intermediate_ssm, *cache.intermediate_conv_window]
    # The state after the last accepted token becomes the running state, and that after the tracked
    # token becomes the prefix cache's checkpoint. A negative index means that there is none.
    for targets, nodes in ((slots, last_nodes), (checkpoints, tracked_nodes)):
        if targets is not None and nodes is not None:
            (rows,) = ((targets >= 0) & (nodes >= 0)).nonzero(as_tuple=True)
            for pool, per_token in zip(pools, per_token_pools, strict=True):
                pool[:, targets[rows]] = per_token[:, rows, nodes[rows]]


@patch(
    "attention.fla.layernorm_gated.RMSNorm.forward",
    "attention.fla.fused_norm_gate.FusedRMSNormGated.forward",
    root=_OPS,
    remove_when=_IN_TORCH,
)
def _norm_and_gate(_original: Original, norm: RMSNorm, x: Tensor, gate: Tensor) -> Tensor:
    """SGLang runs the gated norm after a gated-delta or KDA layer as a Triton kernel."""
    activated = gate.float().sigmoid() if norm.activation == "sigmoid" else F.silu(gate.float())
    normed = F.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.eps)
    return (normed * activated).to(x.dtype)


@patch("elementwise.elementwise.fused_sigmoid_mul", root=_OPS, remove_when=_IN_TORCH)
def _gate_attention(_original: Original, output: Tensor, gate: Tensor, inplace: bool) -> Tensor:
    """SGLang applies Qwen3.5's gate after attention with a Triton kernel."""
    return output * gate.reshape(output.shape).sigmoid()


@patch("elementwise.elementwise.fused_gate_sigmoid_mul_add", root=_OPS, remove_when=_IN_TORCH)
def _add_shared_expert(
    _original: Original, hidden: Tensor, gate_weight: Tensor, shared: Tensor, output: Tensor
) -> None:
    """SGLang gates and adds Qwen3.5's shared expert with a Triton kernel."""
    output.addcmul_((hidden @ gate_weight).sigmoid().unsqueeze(1), shared)


@patch(
    "Tensor.pin_memory", root="torch", remove_when="SGLang pins memory only where there is a GPU."
)
def _pin_nothing(_original: Original, tensor: Tensor) -> Tensor:
    """Plain decoding pins its list of the states to checkpoint, and pinning needs a GPU."""
    return tensor


@patch("models.qwen3_5._GDN_FUSED_QKVZBA_RATIOS", remove_when=_IN_TORCH)
def _split_in_torch(_ratios: tuple[int, ...]) -> tuple[int, ...]:
    """Qwen3.5 splits its projections with Triton, for the commonest numbers of heads."""
    return ()


@patch("models.qwen3_next._is_cpu", remove_when=_IN_TORCH)
def _split_as_on_a_cpu(_is_sglangs_engine: bool) -> bool:
    """Qwen3-Next splits its projections with Triton, except on SGLang's own CPU engine."""
    return True
