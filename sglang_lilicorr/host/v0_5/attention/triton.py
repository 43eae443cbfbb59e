"""SGLang's Triton attention, with one mask and one list of slots for all widths."""

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.runtime_context import get_buffer, get_spec
from sglang.srt.speculative.eagle_utils import TreeMaskMode

from sglang_lilicorr.host.v0_5.attention.mask import tree_mask


class TreeTriton(TritonAttnBackend):
    tree_mask_spans_prefix = True

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table = self.req_to_token_pool.req_to_token
        slots = get_buffer(
            "lilicorr_triton_slots", lambda: table.new_zeros(table.numel(), dtype=torch.long)
        )
        super().init_cuda_graph_state(max_bs, max_num_tokens, kv_indices_buf=slots)
        if self.topk > 1:  # SGLang copies a step's mask into this one, unless they are the same.
            mask = tree_mask(self, get_spec().speculative_num_draft_tokens)
            self._verify_mask = VerifyMask(mask.buffer, TreeMaskMode.FULL_MASK, max_bs)
