"""Verifies a tree on FlashAttention 3 and 4. Every other forward runs SGLang's own code.

SGLang can verify a tree here too, but it reads a mask as long as the context and takes five more
launches in each layer.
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

# The names of SGLang's page tables, each with the KV pool that it indexes.
_PAGE_TABLES = {"page_table": "full", "page_table_draft_decode": "full", "swa_page_table": "window"}


class _Kind(NamedTuple):
    """The settings that decide how a layer splits its keys. Equal layers share one split."""

    window: int
    is_chunked: bool
    in_window_pool: bool


class _Prefix(NamedTuple):
    """The far keys, in the form of FlashAttention's arguments."""

    pages: Tensor
    lengths: Tensor
    window: tuple[int, int] = (-1, -1)
    is_hidden: Tensor | None = None
    """[N * Q, 1]: true for a node in a later attention chunk, which sees none of these keys."""


def cast_query(
    backend: stock.FlashAttentionBackend, q: Tensor, layer: RadixAttention, requests: int
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """Cast the query to suit an 8-bit KV cache, if there is one.

    Also return the keyword arguments with which FlashAttention undoes that cache's scales.
    """
    q, _, _, k_descale, v_descale = flash_attention.query_caster(backend, layer)(
        q,
        None,
        None,
        layer,
        logical_batch_size=requests,
        kv_head_num=layer.tp_k_head_num,
        is_prefill=True,
    )
    return q, {"k_descale": k_descale, "v_descale": v_descale}


class TreeFlashAttention(stock.FlashAttentionBackend):
    """SGLang's FlashAttention backend, with a verify that is split into far and near keys."""

    tree_mask_spans_prefix = False
    local_attn_builder: object

    def __init__(self, runner: ModelRunner, version: int) -> None:
        super().__init__(runner, fa_impl_ver=version)
        # SGLang then prepares the metadata of a chain, whose page table serves our prefix too.
        self.topk = 1
        self._kinds: set[_Kind] = {self._kind_of(layer) for layer in layers.layers_of(runner)}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Share the page tables among all widths, since SGLang refills them before each replay."""
        super().init_cuda_graph_state(max_bs, max_num_tokens)
        decode = self.decode_cuda_graph_metadata
        for buffers in (decode, self.target_verify_metadata, self.draft_extend_metadata):
            for name in _PAGE_TABLES.keys() & buffers.keys():
                table = buffers[name]
                key = f"lilicorr_page_table_{_PAGE_TABLES[name]}_{table.shape}"
                # The first backend to ask for this key supplies the table, and later ones reuse it.
                buffers[name] = get_buffer(key, table.detach)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        builder = self.local_attn_builder
        if forward_batch.forward_mode.is_target_verify():
            # SGLang's planner of attention chunks waits for the device, and assumes a chain.
            self.local_attn_builder = None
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
        """Whether this forward is ours: the verify of a tree, or any verify in attention chunks."""
        if not forward_batch.forward_mode.is_target_verify():
            return False
        return self.has_local_attention or forward_batch.spec_info.custom_mask is not None

    def _kind_of(self, layer: RadixAttention) -> _Kind:
        is_chunked = self.has_local_attention and layer.use_irope
        in_pool = layers.in_window_pool(self.token_to_kv_pool, layer)
        return _Kind(layers.window_of(layer), is_chunked, in_pool)

    def _prepare_tree(self, forward_batch: ForwardBatch) -> None:
        """Split the keys once for each kind of layer."""
        if not self._is_split(forward_batch):
            return
        if (mask := layers.nodes_mask(forward_batch)) is None:
            # This is a chain under chunked attention, so its mask is causal.
            width = forward_batch.spec_info.draft_token_num
            mask = self.req_to_token.new_ones(forward_batch.batch_size, width, width).byte().tril()
        self._splits = {kind: self._split(kind, forward_batch, mask) for kind in self._kinds}

    def _split(
        self, kind: _Kind, forward_batch: ForwardBatch, mask: Tensor
    ) -> tuple[_Prefix | None, Near]:
        """Divide the keys into far and near ones, for a tree with `mask` [N, Q, Q]."""
        rows = forward_batch.req_pool_indices
        lengths = forward_batch.seq_lens.int()
        if kind.window >= 0:
            return self._split_window(kind, rows, lengths, mask)
        requests, width, _ = mask.shape
        new_slots = forward_batch.out_cache_loc[: requests * width].view(requests, width)
        slots = self._in_pool_of(kind, new_slots)
        if not kind.is_chunked:
            return _Prefix(self.forward_metadata.page_table, lengths), Near(slots, mask)
        visible, is_in_later_chunk = in_chunks(lengths, mask, self.attention_chunk_size)
        pages = self._pages_of_last_chunk(kind, rows, lengths)
        chunk_lengths = lengths % self.attention_chunk_size
        prefix = _Prefix(pages, chunk_lengths, is_hidden=is_in_later_chunk.view(-1, 1))
        return prefix, Near(slots, visible)

    def _split_window(
        self, kind: _Kind, rows: Tensor, lengths: Tensor, mask: Tensor
    ) -> tuple[_Prefix | None, Near]:
        """Split a sliding window. If it is narrower than the tree, our kernel reads all of it."""
        width = mask.shape[1]
        has_far = kind.window >= width
        slots, visible = near_in_window(
            self.req_to_token, rows, lengths, mask, kind.window, has_far
        )
        near = Near(self._in_pool_of(kind, slots), visible)
        if not has_far:
            return None, near
        metadata = self.forward_metadata
        pages = metadata.swa_page_table if kind.in_window_pool else metadata.page_table
        # FlashAttention aligns the queries with the last Q keys. Ours come after those keys, so
        # the window moves by Q.
        return _Prefix(pages, lengths, (kind.window - width, width)), near

    def _pages_of_last_chunk(self, kind: _Kind, rows: Tensor, lengths: Tensor) -> Tensor:
        """Return a page table that starts at the attention chunk of each request's root."""
        table = self.req_to_token
        chunk_size = self.attention_chunk_size
        page_size = self.page_size
        offsets = torch.arange(0, min(chunk_size, table.shape[1]), page_size, device=rows.device)
        chunk_starts = lengths - lengths % chunk_size
        page_starts = (chunk_starts.unsqueeze(1) + offsets).clamp(max=table.shape[1] - 1)
        first_slots = self._in_pool_of(kind, table[rows.unsqueeze(1), page_starts])
        return (first_slots // page_size).int()

    def _in_pool_of(self, kind: _Kind, slots: Tensor) -> Tensor:
        """Translate slots of the full pool to the pool that this kind of layer reads."""
        if kind.in_window_pool:
            return layers.to_window_pool(self.token_to_kv_pool, slots)
        return slots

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
        pool = self.token_to_kv_pool
        prefix, near = self._splits[self._kind_of(layer)]
        if save_kv_cache:
            window_slots = self.forward_metadata.swa_out_cache_loc
            layers.store_kv(pool, layer, forward_batch, k, v, window_slots)
        q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim).contiguous()
        cast_q, descales = cast_query(self, q, layer, len(near.slots))
        far = None
        if prefix is not None:
            caches = self.get_paged_mha_kv_cache(layer)
            far = self._attend_far(cast_q, *caches, layer=layer, prefix=prefix, **descales)
        scales = Scales(layer.scaling, 1.0, layer.logit_cap, sinks)
        if descales["k_descale"] is not None:
            # Our kernel undoes the cache's scales only where FlashAttention does.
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
        """Verify a layer of latent attention (MLA).

        A cached key is the value followed by a rotary part. FlashAttention takes the two as
        separate tensors, and our kernel takes the key whole.
        """
        pool = self.token_to_kv_pool
        rank = layer.v_head_dim
        prefix, near = self._splits[self._kind_of(layer)]
        assert prefix is not None
        if save_kv_cache:
            pool.set_mla_kv_buffer(layer, KVWriteLoc.for_layer(forward_batch, layer), k, k_rope)
        q, q_rope = (x.view(len(x), layer.tp_q_head_num, -1) for x in (q, q_rope))
        keys = pool.get_key_buffer(layer.layer_id).to(q.dtype)
        rope_pages = stock.paged_view(keys[..., rank:], self.page_size)
        value_pages = stock.paged_view(keys[..., :rank], self.page_size)
        far = self._attend_far(q_rope, rope_pages, value_pages, layer=layer, prefix=prefix, qv=q)
        queries = torch.cat([q, q_rope], dim=2)
        scales = Scales(layer.scaling, 1.0, layer.logit_cap)
        return attend_near(queries, keys, keys[..., :rank], far, near, scales).flatten(1)

    def _attend_far(
        self, *tensors: Tensor, layer: RadixAttention, prefix: _Prefix, **extras: Tensor | None
    ) -> Far:
        """Run FlashAttention over the prefix. `tensors` are the queries and the two caches."""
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
        if prefix.is_hidden is not None:
            # `log_mass` is the log-sum-exp of the scores, which weighs the far output in the merge.
            log_mass.masked_fill_(prefix.is_hidden.T, -torch.inf)
        return Far(output, log_mass.T, log_unit=1.0)
