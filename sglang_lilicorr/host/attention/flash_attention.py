"""FlashAttention 3 and 4. All but a tree's verify is SGLang's own code.

SGLang's own trees read a mask as long as the context, and take five more launches a layer.
"""

from typing import NamedTuple

import torch
from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_buffer
from torch import Tensor

from sglang_lilicorr.host.attention import layers
from sglang_lilicorr.host.compat.installed import flash_attention
from sglang_lilicorr.kernels.near_attention import Far, Near, Scales, attend_near
from sglang_lilicorr.speculative.key_split import in_chunks, near_in_window

_PAGE_TABLES = {"page_table": "full", "page_table_draft_decode": "full", "swa_page_table": "window"}


class _Kind(NamedTuple):
    """Layers of one kind split their keys alike."""

    window: int
    is_chunked: bool
    in_window_pool: bool


class _Prefix(NamedTuple):
    """The far keys, as FlashAttention is told of them."""

    pages: Tensor
    lengths: Tensor
    window: tuple[int, int] = (-1, -1)
    is_blind: Tensor | None = None
    """[N * Q, 1]: the nodes that see none of them."""


def cast_query(
    backend: stock.FlashAttentionBackend, q: Tensor, layer: RadixAttention, requests: int
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """For a KV cache in 8 bits, with the kernel's arguments that then undo its scales."""
    q, _, _, keys, values = flash_attention.query_caster(backend, layer)(
        *(q, None, None, layer),
        logical_batch_size=requests,
        kv_head_num=layer.tp_k_head_num,
        is_prefill=True,
    )
    return q, {"k_descale": keys, "v_descale": values}


class TreeFlashAttention(stock.FlashAttentionBackend):
    tree_mask_spans_prefix = False
    local_attn_builder: object

    def __init__(self, runner: ModelRunner, version: int) -> None:
        super().__init__(runner, fa_impl_ver=version)
        self.topk = 1  # SGLang then prepares a chain, whose page table serves our prefix too.
        self._kinds: set[_Kind] = {*map(self._kind_of, layers.layers_of(runner))}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A page table is filled before each replay, so one serves all graphs."""
        super().init_cuda_graph_state(max_bs, max_num_tokens)
        decode = self.decode_cuda_graph_metadata
        for buffers in (decode, self.target_verify_metadata, self.draft_extend_metadata):
            for name in {*_PAGE_TABLES} & {*buffers}:
                own = buffers[name]
                key = f"lilicorr_page_table_{_PAGE_TABLES[name]}_{own.shape}"
                buffers[name] = get_buffer(key, own.detach)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        builder = self.local_attn_builder
        if forward_batch.forward_mode.is_target_verify():
            self.local_attn_builder = None  # It would wait for the device, to plan a chain.
        super().init_forward_metadata(forward_batch)
        self.local_attn_builder = builder
        self._prepare_tree(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self._prepare_tree(forward_batch)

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
        attend = super().forward_extend
        if self._is_split(forward_batch):
            attend = self._verify_latent if self.use_mla else self._verify
        return attend(q, k, v, layer, forward_batch, save_kv_cache, **extras)

    def _is_split(self, forward_batch: ForwardBatch) -> bool:
        if not forward_batch.forward_mode.is_target_verify():
            return False
        return self.has_local_attention or forward_batch.spec_info.custom_mask is not None

    def _kind_of(self, layer: RadixAttention) -> _Kind:
        is_chunked = self.has_local_attention and layer.use_irope
        in_pool = layers.in_window_pool(self.token_to_kv_pool, layer)
        return _Kind(layers.window_of(layer), is_chunked, in_pool)

    def _prepare_tree(self, forward_batch: ForwardBatch) -> None:
        if not self._is_split(forward_batch):
            return
        if (own := layers.nodes_mask(forward_batch)) is None:
            width = forward_batch.spec_info.draft_token_num
            own = self.req_to_token.new_ones(forward_batch.batch_size, width, width).byte().tril()
        self._splits = {kind: self._split(kind, forward_batch, own) for kind in self._kinds}

    def _split(
        self, kind: _Kind, forward_batch: ForwardBatch, own: Tensor
    ) -> tuple[_Prefix | None, Near]:
        def in_pool(slots: Tensor) -> Tensor:
            is_moved = kind.in_window_pool
            return layers.to_window_pool(self.token_to_kv_pool, slots) if is_moved else slots

        (requests, width, _), table, metadata = own.shape, self.req_to_token, self.forward_metadata
        rows, lengths = forward_batch.req_pool_indices, forward_batch.seq_lens.int()
        if kind.window >= 0:
            has_far = kind.window >= width
            slots, visible = near_in_window(table, rows, lengths, own, kind.window, has_far)
            pages = metadata.swa_page_table if kind.in_window_pool else metadata.page_table
            # FlashAttention takes the queries for the last Q keys, which they follow.
            prefix = _Prefix(pages, lengths, (kind.window - width, width))
            return prefix if has_far else None, Near(in_pool(slots), visible)
        slots = in_pool(forward_batch.out_cache_loc[: requests * width].view(requests, width))
        if not kind.is_chunked:
            return _Prefix(metadata.page_table, lengths), Near(slots, own)
        chunk, page = self.attention_chunk_size, self.page_size
        visible, has_left = in_chunks(lengths, own, chunk)
        offsets = torch.arange(0, min(chunk, table.shape[1]), page, device=own.device)
        firsts = ((lengths - lengths % chunk).unsqueeze(1) + offsets).clamp(max=table.shape[1] - 1)
        pages = (in_pool(table[rows.unsqueeze(1), firsts]) // page).int()
        return _Prefix(pages, lengths % chunk, is_blind=has_left.view(-1, 1)), Near(slots, visible)

    def _verify(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool,
        sinks: Tensor | None = None,
    ) -> Tensor:
        pool, (prefix, near) = self.token_to_kv_pool, self._splits[self._kind_of(layer)]
        if save_kv_cache:
            window_slots = self.forward_metadata.swa_out_cache_loc
            layers.store_kv(pool, layer, forward_batch, k, v, window_slots)
        q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim).contiguous()
        cast, descales = cast_query(self, q, layer, len(near.slots))
        far = None
        if prefix is not None:
            caches = self.get_paged_mha_kv_cache(layer)
            far = self._attend_far(cast, *caches, layer=layer, prefix=prefix, **descales)
        scales = Scales(layer.scaling, 1.0, layer.logit_cap, sinks)
        if descales["k_descale"] is not None:
            scales = layers.scales_of(layer, sinks)
        keys, values = pool.get_kv_buffer(layer.layer_id)
        return attend_near(q, keys, values, far, near, scales).flatten(1)

    def _verify_latent(
        self,
        q: Tensor,
        k: Tensor,
        _v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool,
        q_rope: Tensor,
        k_rope: Tensor,
    ) -> Tensor:
        """A key is its value and a rotary part, which FlashAttention takes apart."""
        pool, rank = self.token_to_kv_pool, layer.v_head_dim
        prefix, near = self._splits[self._kind_of(layer)]
        assert prefix is not None
        if save_kv_cache:
            pool.set_mla_kv_buffer(layer, KVWriteLoc.for_layer(forward_batch, layer), k, k_rope)
        q, q_rope = (x.view(len(x), layer.tp_q_head_num, -1) for x in (q, q_rope))
        keys = pool.get_key_buffer(layer.layer_id).to(q.dtype)
        caches = (stock.paged_view(x, self.page_size) for x in (keys[..., rank:], keys[..., :rank]))
        far = self._attend_far(q_rope, *caches, layer=layer, prefix=prefix, qv=q)
        queries, scales = torch.cat([q, q_rope], dim=2), Scales(layer.scaling, 1.0, layer.logit_cap)
        return attend_near(queries, keys, keys[..., :rank], far, near, scales).flatten(1)

    def _attend_far(
        self, *tensors: Tensor, layer: RadixAttention, prefix: _Prefix, **extras: Tensor | None
    ) -> Far:
        output, log_mass, *_ = flash_attention.kernel(self, layer)(
            *tensors,
            page_table=prefix.pages,
            cache_seqlens=prefix.lengths,
            cu_seqlens_q=self.forward_metadata.cu_seqlens_q,
            max_seqlen_q=len(tensors[0]) // len(prefix.lengths),
            softmax_scale=layer.scaling,
            causal=False,
            window_size=prefix.window,
            softcap=layer.logit_cap,
            return_softmax_lse=True,
            num_splits=self.num_splits,
            **extras,
        )
        if prefix.is_blind is not None:
            log_mass.masked_fill_(prefix.is_blind.T, -torch.inf)
        return Far(output, log_mass.T, log_unit=1.0)
