"""SGLang's Triton attention, with one mask and one list of slots for all widths.

Its sliding windows go by a node's index, so our kernel verifies those layers.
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


class TreeTriton(TritonAttnBackend):
    tree_mask_spans_prefix = True

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self._windows = {self._kind_of(layer) for layer in layers.layers_of(runner)} - {(-1, False)}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table = self.req_to_token_pool.req_to_token
        slots = get_buffer(
            "lilicorr_triton_slots", lambda: table.new_zeros(table.numel(), dtype=torch.long)
        )
        super().init_cuda_graph_state(max_bs, max_num_tokens, kv_indices_buf=slots)
        if self.topk > 1:  # SGLang copies a step's mask into this one, unless they are the same.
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
            if layer.k_scale is not None:  # The pool scales them in place.
                k, v = k.clone(), v.clone()
            window_slots = self.forward_metadata.swa_out_cache_loc
            layers.store_kv(pool, layer, forward_batch, k, v, window_slots)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        near, scales = self._near[self._kind_of(layer)], layers.scales_of(layer, **extras)
        keys, values = pool.get_kv_buffer(layer.layer_id)
        return attend_near(q, keys, values, None, near, scales).flatten(1)

    def _kind_of(self, layer: RadixAttention) -> tuple[int, bool]:
        window = layers.window_of(layer)
        return window, window >= 0 and layers.in_window_pool(self.token_to_kv_pool, layer)

    def _prepare_windows(self, forward_batch: ForwardBatch) -> None:
        if not forward_batch.forward_mode.is_target_verify():
            return
        pool, self._near = self.req_to_token_pool, dict[tuple[int, bool], Near]()
        place = pool.req_to_token, forward_batch.req_pool_indices, forward_batch.seq_lens
        for window, in_pool in self._windows:
            own = ancestors(pool, forward_batch.batch_size, forward_batch.spec_info.draft_token_num)
            slots, visible = near_in_window(*place, own, window, has_far=False)
            if in_pool:
                slots = layers.to_window_pool(self.token_to_kv_pool, slots)
            self._near[window, in_pool] = Near(slots, visible)
