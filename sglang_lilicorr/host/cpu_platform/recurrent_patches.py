"""Torch in place of the Triton kernels of SGLang's recurrent layers. Its backends stay its own."""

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


def _tape(states: Tensor | None, rows: Tensor | None) -> IntermediateStates | None:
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
    """A prefill's convolution is Triton's."""
    output, taps = x.new_zeros(x.shape[::-1]).T, Filter(weight, bias, bool(activation))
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
    """So is that of decoding, and of stock's chain."""
    tape = _tape(intermediate_conv_window, intermediate_state_indices)
    given = Filter(weight, bias, bool(activation)), conv_state, conv_state_indices, tape
    return convolve(x, *given) if x.ndim == 3 else convolve(x.unsqueeze(2), *given).squeeze(2)


@patch(
    "layers.attention.linear.kernels.gdn_triton.TritonGDNKernel.supports_packed_decode",
    "layers.attention.linear.kernels.kda_triton.TritonKDAKernel.supports_packed_decode",
    remove_when=_IN_TORCH,
)
def _decode_unpacked(_is_supported: bool) -> bool:
    """One version of the delta rule then serves decoding and stock's chain."""
    return False


@patch(
    "attention.linear.fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update",
    root=_OPS,
    remove_when=_IN_TORCH,
)
def _step_delta_rule(
    _original: Original, *, lower_bound: float | None = None, **given: Tensor
) -> Tensor:
    """The delta rule, token by token, is Triton's."""
    q, k, v = (given[name][0] for name in "qkv")
    steps, gates = given["a"].reshape(*v.shape[:2], -1), given["b"].reshape(v.shape[:2])
    rule = RecurrenceParams(given["A_log"], given["dt_bias"], floor=lower_bound)
    tape = _tape(given.get("intermediate_states_buffer"), given.get("intermediate_state_indices"))
    place = given["initial_state_source"], given["initial_state_indices"], tape
    return (
        decode(terms_of(RecurrenceInputs(q, k, v, steps, gates), rule), *place)
        .to(v.dtype)
        .unsqueeze(0)
    )


@patch("attention.linear.fused_gdn_gating.fused_gdn_gating", root=_OPS, remove_when=_IN_TORCH)
def _gate(
    _original: Original, log_rates: Tensor, a: Tensor, b: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """A prefill's gates are Triton's."""
    g = -log_rates.float().exp() * F.softplus(a.float() + bias.float())
    return g.unsqueeze(0), b.float().sigmoid().unsqueeze(0)


def _prefill_delta_rule(
    terms: Terms, given: dict[str, Tensor]
) -> tuple[Tensor, list[list[Tensor]]]:
    """The outputs, and each request's state before each of its chunks."""
    pool, outputs, before = given["initial_state"], [], []
    spans = pairwise(given["cu_seqlens"].tolist())
    for slot, (start, end) in zip(given["initial_state_indices"].tolist(), spans, strict=True):
        output, states = prefill(terms, [*range(start, end, CHUNK_SIZE), end], pool[slot].clone())
        pool[slot] = states.pop()
        outputs.append(output)
        before.append(states)
    return torch.cat(outputs).to(given["v"].dtype).unsqueeze(0), before


@patch("attention.fla.chunk.chunk_gated_delta_rule", root=_OPS, remove_when=_IN_TORCH)
def _prefill_gated_delta(_original: Original, **given: Tensor) -> tuple[Tensor, None, Tensor]:
    """A gated-delta prefill is Triton's."""
    q, k, v, g, beta = (given[name][0] for name in ("q", "k", "v", "g", "beta"))
    output, before = _prefill_delta_rule(delta_terms(q, k, v, g.unsqueeze(2), beta), given)
    return output, None, torch.cat([*map(torch.stack, before)]).unsqueeze(0)


@patch("attention.fla.kda.chunk_kda", root=_OPS, remove_when=_IN_TORCH)
def _prefill_kda(
    _original: Original, *, lower_bound: float | None, **given: Tensor
) -> Tensor | tuple[Tensor, None]:
    """So is KDA's. It writes the states that the prefix cache tracks to a buffer of their own."""
    tokens = RecurrenceInputs(*(given[name][0] for name in ("q", "k", "v", "g", "beta")))
    terms = terms_of(tokens, RecurrenceParams(given["A_log"], given["dt_bias"], floor=lower_bound))
    output, before = _prefill_delta_rule(terms, given)
    if given["track_state"] is not None:
        for request, chunk in enumerate(given["track_chunk_idx"].tolist()):
            given["track_state"][request] = before[request][chunk]
    return (output, None) if given["output_intermediate_states"] else output


@patch("mamba.triton_ops.mamba_chunk_scan_combined", root=_OPS, remove_when=_IN_TORCH)
def _prefill_mamba2(
    _original: Original, *tensors: Tensor, chunk_size: int, **given: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """So is Mamba2's. Its chunks lie on one grid over the whole batch."""
    (x,), (dt,), rates, (keys,), (queries,) = tensors
    terms = terms_of(
        RecurrenceInputs(queries, keys, x, dt.unsqueeze(2), None),
        RecurrenceParams(rates, given["dt_bias"]),
    )
    tracked = [] if given["track_end_locs"] is None else given["track_end_locs"].tolist()
    bounds, grid, after = given["cu_seqlens"].tolist(), range(0, len(x), chunk_size), {}
    after[0] = empty = torch.zeros(*x.shape[1:], keys.shape[2])
    for request, (start, end) in enumerate(pairwise(bounds)):
        cuts = sorted({cut for cut in (*bounds, *grid, *tracked) if start <= cut <= end})
        known = empty if given["initial_states"] is None else given["initial_states"][request]
        output, states = prefill(terms, cuts, known)
        given["out"][0, start:end] = output + given["D"].unsqueeze(1) * x[start:end]
        after |= zip(cuts[1:], states[1:], strict=True)

    def at(cuts: range | list[int]) -> Tensor:
        return torch.stack([after[cut] for cut in cuts]).to(given["state_dtype"])

    return at(grid).unsqueeze(0), at(bounds[1:]), at(tracked).unsqueeze(0) if tracked else None


@patch("mamba.triton_ops.selective_state_update", root=_OPS, remove_when=_IN_TORCH)
def _step_mamba2(_original: Original, states: Tensor, *tensors: Tensor, **given: Tensor) -> None:
    """Mamba2, token by token, is Triton's. What is one value a head arrives expanded."""
    x, dt, rates, keys, queries, skip = tensors
    x, dt, keys, queries = (part.flatten(0, -3) for part in (x, dt, keys, queries))
    rule = RecurrenceParams(rates[:, 0, 0], given["dt_bias"][:, 0])
    terms = terms_of(RecurrenceInputs(queries, keys, x, dt[..., :1], None), rule)
    tape = _tape(given.get("intermediate_states_buffer"), given.get("intermediate_state_indices"))
    output = decode(terms, states, given["state_batch_indices"], tape) + skip * x
    given["out"].copy_(output.view_as(given["out"]))


@patch(
    "layers.attention.mamba.mamba.MambaMixer2.forward",
    remove_when="SGLang imports Mamba2's convolutions on every platform.",
)
def _name_convolutions(original: Original, *args: object, **kwargs: object) -> object:
    """SGLang imports them only for the devices that it knows."""
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        vars(mamba)[name] = vars(mamba)[f"{name}_triton"] = vars(causal_conv1d)[f"_{name}_triton"]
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
    """The copy for the prefix cache, of one layer or of all, is Triton's."""
    pools = [windows, states] if windows.ndim == 4 else [windows[None], states[None]]
    copy_slots(pools, slots[:requests], checkpoints, is_due)


@patch(_SCATTER + "scatter_mamba_states_after_mtp_verify", root=_OPS, remove_when=_IN_TORCH)
def _commit_stocks_chain(
    _original: Original,
    cache: MambaPool.SpeculativeState,
    slots: Tensor,
    lasts: Tensor,
    checkpoints: Tensor | None,
    tracked: Tensor | None,
    **_hints: object,
) -> None:
    """So is the commit from a state for each node."""
    pools = [cache.temporal, *cache.conv], [cache.intermediate_ssm, *cache.intermediate_conv_window]
    for targets, nodes in ((slots, lasts), (checkpoints, tracked)):
        if targets is not None and nodes is not None:
            (rows,) = ((targets >= 0) & (nodes >= 0)).nonzero(as_tuple=True)
            for pool, tape in zip(*pools, strict=True):
                pool[:, targets[rows]] = tape[:, rows, nodes[rows]]


@patch(
    "attention.fla.layernorm_gated.RMSNorm.forward",
    "attention.fla.fused_norm_gate.FusedRMSNormGated.forward",
    root=_OPS,
    remove_when=_IN_TORCH,
)
def _norm_and_gate(_original: Original, norm: RMSNorm, x: Tensor, gate: Tensor) -> Tensor:
    """The norm after a gated-delta or KDA layer is Triton's."""
    opened = gate.float().sigmoid() if norm.activation == "sigmoid" else F.silu(gate.float())
    normed = F.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.eps)
    return (normed * opened).to(x.dtype)


@patch("elementwise.elementwise.fused_sigmoid_mul", root=_OPS, remove_when=_IN_TORCH)
def _gate_attention(_original: Original, output: Tensor, gate: Tensor, inplace: bool) -> Tensor:
    """Qwen3.5's gate after attention is Triton's."""
    return output * gate.reshape(output.shape).sigmoid()


@patch("elementwise.elementwise.fused_gate_sigmoid_mul_add", root=_OPS, remove_when=_IN_TORCH)
def _add_shared_expert(
    _original: Original, hidden: Tensor, gate_weight: Tensor, shared: Tensor, output: Tensor
) -> None:
    """So is its gate on the shared expert."""
    output.addcmul_((hidden @ gate_weight).sigmoid().unsqueeze(1), shared)


@patch("Tensor.pin_memory", root="torch", remove_when="SGLang pins only where there is a GPU.")
def _pin_nothing(_original: Original, tensor: Tensor) -> Tensor:
    """Plain decoding pins its list of the states to checkpoint."""
    return tensor


@patch("models.qwen3_5._GDN_FUSED_QKVZBA_RATIOS", remove_when=_IN_TORCH)
def _split_in_torch(_ratios: tuple[int, ...]) -> tuple[int, ...]:
    """Qwen3.5 splits its projections with Triton, for the commonest numbers of heads."""
    return ()


@patch("models.qwen3_next._is_cpu", remove_when=_IN_TORCH)
def _split_as_on_a_cpu(_is_sglangs_engine: bool) -> bool:
    """So does Qwen3-Next, except on SGLang's own CPU engine."""
    return True
