"""This module reaches SGLang's KV and state pools, and the attention backends' views of them."""

from typing import TYPE_CHECKING

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.allocation_sizing import get_alloc_page_size, get_alloc_reserve_per_decode
from sglang.srt.mem_cache.kv_index_translator import KVIndexTranslator as Translator
from sglang.srt.mem_cache.kv_loc_plan import KVLocPlan as Plan
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

if TYPE_CHECKING:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

PLAN = "kv_loc_plan"
"""The field in which a batch and a verify's input keep the plan of their KV slots."""
UNUSED_CONTEXT = 2
"""SGLang ends an answer this many tokens before the context's end."""


def translator_of(runner: ModelRunner) -> Translator:
    """Return the object that translates slot ids into places in the runner's pools."""
    return runner.kv_index_translator


def plan_of(batch: ForwardBatch) -> Plan:
    return batch.kv_loc_plan


def where_to_write(
    batch: ForwardBatch, layer: RadixAttention, window_slots: Tensor | None = None
) -> KVWriteLoc:
    """Return the places at which `set_kv_buffer` is to store this layer's new KV."""
    return KVWriteLoc.for_layer(batch, layer, swa_loc=window_slots)


def state_index(backend: AttentionBackend, layer_id: int) -> int:
    """Return a recurrent layer's index in the state pool.

    If the layer's state is being loaded from host memory, this waits for it.
    """
    return backend.req_to_token_pool.mamba2_layer_index(layer_id)


def spare_columns() -> int:
    """Return how many slots a request may have reserved past its last token.

    Each takes a column in the request's row of the slot table.
    """
    return get_alloc_reserve_per_decode() + get_alloc_page_size() - 1


def keep_no_accept_lengths(recurrent: AttentionBackend) -> None:
    """Drop the backend's accept lengths, with which it would read a state for each node."""
    recurrent.accept_lens_pool = None


def widen_window(triton: AttentionBackend) -> None:
    """Make a Triton backend's sliding windows one key longer."""
    triton.sliding_window_size += 1


def stage_plan(wrapper: "BatchPrefillWithPagedKVCacheWrapper", pinned: Tensor) -> None:
    """Make FlashInfer copy its next plan to the device through the buffer `pinned`."""
    wrapper._pin_memory_int_workspace_buffer = pinned
