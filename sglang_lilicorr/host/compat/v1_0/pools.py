"""How a forward finds its slots in SGLang's pools."""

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
"""The field in which a batch and a verify's input keep their plan."""
UNUSED_CONTEXT = 0
"""SGLang ends an answer this many tokens before the context's end."""


def translator_of(runner: ModelRunner) -> Translator:
    return runner.runner_ids


def plan_of(batch: ForwardBatch) -> Plan:
    return batch.iteration_ids


def where_to_write(
    batch: ForwardBatch, layer: RadixAttention, window_slots: Tensor | None = None
) -> KVWriteLoc:
    return KVWriteLoc.for_layer(batch, layer, window_locs=window_write_locs(None, window_slots))


def state_index(backend: AttentionBackend, layer_id: int) -> int:
    """A recurrent layer's place in the state pool, once its state is back from host memory."""
    backend.kv_layers.read(layer_id, STATE_PART)
    return backend.req_to_token_pool.mamba_map[layer_id]


def spare_columns() -> int:
    """How far a request's reserved slots can reach past its tokens."""
    return get_max_decode_ahead(get_alloc_page_size())


def keep_no_accept_lengths(_recurrent: AttentionBackend) -> None:
    """This version keeps none."""


def widen_window(triton: AttentionBackend) -> None:
    triton.window_lengths = {name: size + 1 for name, size in triton.window_lengths.items()}


def stage_plan(wrapper: "BatchPrefillWithPagedKVCacheWrapper", pinned: Tensor) -> None:
    """FlashInfer's next plan goes to the device through `pinned`, in place of its own two."""
    wrapper._pin_memory_int_workspace_buffers = [pinned, pinned]
