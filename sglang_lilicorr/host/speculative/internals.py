"""Returns the target's hidden states, routed experts and indexer top-k to requests that ask.

A verify computes them for every node, and a request gets those of its accepted path alone.
"""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import (
    ForwardBatch,
    get_server_return_hidden_states_mode,
)
from sglang.srt.model_executor.model_runner import ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel, get_server_args
from sglang.srt.state_capturer.base import BaseTopkCapturer
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from torch import Tensor, nn

from sglang_lilicorr.host.launch.config import process_config
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.speculative.reserve import demand_of
from sglang_lilicorr.interfaces import VerifySlots
from sglang_lilicorr.tree.accept import AcceptResult

_FOR_TREES = "SGLang's capturers know a verify's width."


def keep_the_last_layer(model: nn.Module) -> None:
    """Have the model keep its final hidden states, which the aux hidden states would replace."""
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.keep_last_hidden_states = get_server_return_hidden_states_mode().need_capture()


def of_prompts(batch: ScheduleBatch, output: LogitsProcessorOutput, ends: Tensor) -> None:
    """Put a prefill's final hidden states where the scheduler reads them, if any are asked for.

    `ends` has the offset at which each request's tokens end, in the batch's flat list of tokens.
    """
    if batch.return_hidden_states:
        mode = max(batch.return_hidden_states_mode, get_server_return_hidden_states_mode())
        states = output.last_hidden_states
        output.hidden_states = states.clone() if mode.is_full() else states[ends - 1]
    output.last_hidden_states = None


def of_paths(
    batch: ScheduleBatch,
    result: GenerationBatchResult,
    forward: ModelRunnerOutput,
    slots: VerifySlots,
    accepted: AcceptResult,
) -> None:
    """Reorder a verify's outputs so that each accepted path comes first, as it does in a chain."""

    def along_paths(rows: Tensor) -> Tensor:
        roots = torch.arange(0, slots.ids.numel(), slots.width, device=rows.device)
        return rows[(roots.unsqueeze(1) + accepted.nodes).flatten()]

    output = result.logits_output
    if batch.return_hidden_states:
        output.hidden_states = along_paths(output.last_hidden_states)
    output.last_hidden_states = None
    result.routed_experts_output = forward.routed_experts_output
    result.indexer_topk_output = forward.indexer_topk_output
    for capturer, pending in (
        (get_global_experts_capturer(), forward.routed_experts_output),
        (get_global_indexer_capturer(), forward.indexer_topk_output),
    ):
        if pending is not None:
            pending.out_cache_loc = slots.ids.flatten()
            pending.topk = along_paths(pending.topk)
        elif capturer is not None:
            # Without overlap scheduling, the capturer has already stored a row for every node.
            by_slot = capturer.host_cache.buffer
            by_slot[slots.ids.cpu()] = by_slot[accepted.sources.cpu()]


@patch(
    "speculative.dflash_utils.validate_dflash_request",
    "speculative.spec_sampling_mask.validate_spec_sampling_mask_request",
    remove_when="SGLang asks the algorithm what it can return.",
)
def _allow(_original: Original, _req: Req, *_args: object, **_kwargs: object) -> None:
    """SGLang refuses hidden states and sampling masks under DFLASH, but we can return both."""


@patch("state_capturer.base.BaseTopkCapturer.__init__", remove_when=_FOR_TREES)
def _make_room_for_trees(
    original: Original, capturer: BaseTopkCapturer, *, max_batch_size: int, **kwargs: object
) -> None:
    """SGLang sizes its capturers of experts and top-k for one token a request, not for a tree."""
    demand = demand_of(get_server_args(), process_config())
    groups = get_parallel().num_dp_ranks
    # SGLang may pad a batch to a multiple of the attention ranks, which are at most `tp_size`.
    nodes = (demand.requests + get_parallel().tp_size) * max(demand.widths) * groups
    original(capturer, max_batch_size=max(max_batch_size, nodes), **kwargs)


@patch("state_capturer.base.BaseTopkCapturer.on_forward_end", remove_when=_FOR_TREES)
def _count_tokens(
    original: Original,
    capturer: BaseTopkCapturer,
    *,
    forward_batch: ForwardBatch,
    cuda_graph_batch: int | None,
    **kwargs: object,
) -> object:
    """Under DP attention, SGLang finds a group's rows by the graph's requests, not its tokens."""
    if cuda_graph_batch and forward_batch.spec_info is not None:
        cuda_graph_batch *= forward_batch.spec_info.num_tokens_per_req
    return original(
        capturer, forward_batch=forward_batch, cuda_graph_batch=cuda_graph_batch, **kwargs
    )
