"""This module reaches SGLang's KV and state pools, and the attention backends' views of them."""

from typing import TYPE_CHECKING

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.allocation_sizing import get_alloc_page_size, get_max_decode_ahead
from sglang.srt.mem_cache.kv.alloc.iteration_ids import IterationIds as Plan
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds as Translator
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

if TYPE_CHECKING:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

PLAN = "iteration_ids"
"""The field in which a batch and a verify's input keep the plan of their KV slots."""
UNUSED_CONTEXT = 0
"""SGLang ends an answer this many tokens before the context's end."""


def translator_of(runner: ModelRunner) -> Translator:
    """Return the object that translates slot ids into places in the runner's pools."""
    return runner.runner_ids


def plan_of(batch: ForwardBatch) -> Plan:
    return batch.iteration_ids


def where_to_write(
    batch: ForwardBatch, layer: RadixAttention, window_slots: Tensor | None = None
) -> KVWriteLoc:
    """Return the places at which `set_kv_buffer` is to store this layer's new KV."""
    return KVWriteLoc.for_layer(batch, layer, window_locs=window_write_locs(None, window_slots))


def state_index(backend: AttentionBackend, layer_id: int) -> int:
    """Return a recurrent layer's index in the state pool.

    If the layer's state is being loaded from host memory, this waits for it.
    """
    backend.kv_layers.read(layer_id, STATE_PART)
    return backend.req_to_token_pool.mamba_map[layer_id]


def spare_columns() -> int:
    """Return how many slots a request may have reserved past its last token.

    Each takes a column in the request's row of the slot table.
    """
    return get_max_decode_ahead(get_alloc_page_size())


def keep_no_accept_lengths(_recurrent: AttentionBackend) -> None:
    """This version's recurrent backend keeps no accept lengths, so there are none to drop."""


def widen_window(triton: AttentionBackend) -> None:
    """Make a Triton backend's sliding windows one key longer."""
    triton.window_lengths = {name: size + 1 for name, size in triton.window_lengths.items()}


def stage_plan(wrapper: "BatchPrefillWithPagedKVCacheWrapper", pinned: Tensor) -> None:
    """Make FlashInfer copy its next plan to the device through `pinned`, not its own buffers."""
    wrapper._pin_memory_int_workspace_buffers = [pinned, pinned]
