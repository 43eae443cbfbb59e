"""Verifies a tree on SGLang's Triton attention.

SGLang's kernel reads our tree mask as it is. But it measures a sliding window from a node's index,
where a tree needs the node's depth, so our kernel verifies the layers that have a window.
"""

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_buffer
from sglang.srt.speculative.eagle_utils import TreeMaskMode
from torch import Tensor

from sglang_lilicorr.host.attention import layers
from sglang_lilicorr.host.attention.mask import ancestors, tree_mask
from sglang_lilicorr.kernels.near_attention import Near, attend_near
from sglang_lilicorr.speculative.key_split import near_in_window

_FULL_ATTENTION = (-1, False)


class TreeTriton(TritonAttnBackend):
    """SGLang's Triton backend, with one mask and one list of slots shared by all widths."""

    tree_mask_spans_prefix = True

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        kinds = {self._kind_of(layer) for layer in layers.layers_of(runner)}
        self._window_kinds = kinds - {_FULL_ATTENTION}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table = self.req_to_token_pool.req_to_token
        slots = get_buffer(
            "lilicorr_triton_slots", lambda: table.new_zeros(table.numel(), dtype=torch.long)
        )
        super().init_cuda_graph_state(max_bs, max_num_tokens, kv_indices_buf=slots)
        if self.topk > 1:
            # SGLang copies each step's mask into `_verify_mask`, unless they are the same tensor.
            mask = tree_mask(self.req_to_token_pool, spans_prefix=True)
            self._verify_mask = VerifyMask(mask.buffer, TreeMaskMode.FULL_MASK, max_bs)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        self._prepare_windows(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self._prepare_windows(forward_batch)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        **extras: Tensor,
    ) -> Tensor:
        if layers.window_of(layer) < 0 or not forward_batch.forward_mode.is_target_verify():
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache, **extras)
        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None and v is not None:
            if layer.k_scale is not None:
                # The pool scales its arguments in place.
                k = k.clone()
                v = v.clone()
            window_slots = self.forward_metadata.swa_out_cache_loc
            layers.store_kv(pool, layer, forward_batch, k, v, window_slots)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        near = self._near[self._kind_of(layer)]
        scales = layers.scales_of(layer, **extras)
        keys, values = pool.get_kv_buffer(layer.layer_id)
        return attend_near(q, keys, values, None, near, scales).flatten(1)

    def _kind_of(self, layer: RadixAttention) -> tuple[int, bool]:
        """Return the layer's window, and whether its KV is in the sliding-window pool."""
        window = layers.window_of(layer)
        return window, window >= 0 and layers.in_window_pool(self.token_to_kv_pool, layer)

    def _prepare_windows(self, forward_batch: ForwardBatch) -> None:
        """Find the keys that our kernel reads, once for each kind of sliding-window layer."""
        if not forward_batch.forward_mode.is_target_verify():
            return
        pool = self.req_to_token_pool
        rows = forward_batch.req_pool_indices
        width = forward_batch.spec_info.draft_token_num
        self._near: dict[tuple[int, bool], Near] = {}
        for window, in_window_pool in self._window_kinds:
            mask = ancestors(pool, forward_batch.batch_size, width)
            slots, visible = near_in_window(
                pool.req_to_token, rows, forward_batch.seq_lens, mask, window, has_far=False
            )
            if in_window_pool:
                slots = layers.to_window_pool(self.token_to_kv_pool, slots)
            self._near[window, in_window_pool] = Near(slots, visible)
