"""FlashAttention 3 and 4. All but a tree's verify is SGLang's own code.

SGLang's own trees read a mask as long as the context, and take five more launches a layer.
"""

from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_buffer
from torch import Tensor

from sglang_lilicorr.host.v0_5.attention.layers import nodes_mask, scales_of, store_kv
from sglang_lilicorr.kernels.near_attention import Far, Near, Scales, attend_near


class TreeFlashAttention(stock.FlashAttentionBackend):
    tree_mask_spans_prefix = False

    def __init__(self, runner: ModelRunner, version: int) -> None:
        super().__init__(runner, fa_impl_ver=version)
        self.topk = 1  # SGLang then prepares a chain, whose page table serves our prefix too.

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A page table is filled before each replay, so one serves all graphs."""
        super().init_cuda_graph_state(max_bs, max_num_tokens)
        decode = self.decode_cuda_graph_metadata
        for buffers in (decode, self.target_verify_metadata, self.draft_extend_metadata):
            for name in {"page_table", "page_table_draft_decode"} & {*buffers}:
                own = buffers[name]
                buffers[name] = get_buffer(f"lilicorr_page_table_{own.shape}", own.detach)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        self._prepare_tree(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self._prepare_tree(forward_batch)

    def _prepare_tree(self, forward_batch: ForwardBatch) -> None:
        if (mask := nodes_mask(forward_batch)) is not None:
            slots = forward_batch.out_cache_loc[: len(mask) * mask.shape[1]]
            self._near = Near(slots.view(len(mask), -1), mask)
            self._prefix_lengths = forward_batch.seq_lens.int()

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        **extras: object,
    ) -> Tensor:
        attend = super().forward_extend if nodes_mask(forward_batch) is None else self._verify_tree
        return attend(q, k, v, layer, forward_batch, save_kv_cache, **extras)

    def _verify_tree(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool,
    ) -> Tensor:
        if save_kv_cache:
            store_kv(self.token_to_kv_pool, layer, forward_batch, k, v)
        q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim).contiguous()
        requests, width = self._near.slots.shape
        cast, _, _, k_descale, v_descale = self.prepare_paged_mha_query(
            *(q, None, None, layer),
            logical_batch_size=requests,
            kv_head_num=layer.tp_k_head_num,
            is_prefill=True,
        )
        output, log_mass, *_ = stock.flash_attn_with_kvcache(
            cast,
            *self.get_paged_mha_kv_cache(layer),
            page_table=self.forward_metadata.page_table,
            cache_seqlens=self._prefix_lengths,
            cu_seqlens_q=self.forward_metadata.cu_seqlens_q,
            max_seqlen_q=width,
            k_descale=k_descale,
            v_descale=v_descale,
            softmax_scale=layer.scaling,
            causal=False,
            softcap=layer.logit_cap,
            return_softmax_lse=True,
            num_splits=self.num_splits,
            ver=self.fa_impl_ver,
        )
        far = Far(output, log_mass.T, log_unit=1.0)
        is_scaled = k_descale is not None
        scales = scales_of(layer) if is_scaled else Scales(layer.scaling, 1.0, layer.logit_cap)
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        return attend_near(q, keys, values, far, self._near, scales).flatten(1)
