"""Offers our CPU attention to SGLang as the attention backend named `portable`."""

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from sglang_lilicorr.cpu.attention import Attention, Layer
from sglang_lilicorr.cpu.sequences import Visibility, sequences_of
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.attention.layers import in_window_pool, nodes_mask, window_of
from sglang_lilicorr.host.compat.installed import pools
from sglang_lilicorr.host.launch.targets import is_sparse


class PortableAttnBackend(AttentionBackend):
    """Serves prefill, decode, verify and diffusion forwards, all from the paged KV cache."""

    needs_cpu_seq_lens = False
    tree_mask_spans_prefix = False

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__()
        config = runner.model_config
        if config.is_encoder_decoder or is_sparse(config):
            raise LiLiCorrError(
                "The portable CPU platform has no cross or sparse attention, which "
                f"{config.model_path} needs. Serve this model on a GPU."
            )
        self._chunk_size = config.attention_chunk_size if config.is_local_attention_model else 0
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self._attention: Attention | None = None

    def support_triton(self) -> bool:
        return False

    def shared_read_ends(self, _mode: ForwardMode) -> SharedReadEnds:
        """Have SGLang assume that the whole forward reads the buffers that it shares."""
        return SharedReadEnds.UNKNOWN

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Allocate nothing, since a graph reads only the tensors of its batch."""

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        """Drop the last batch's layout. The first layer builds the new one for all layers."""
        self._attention = None

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        pool = self.token_to_kv_pool
        # A layer in the sliding-window pool finds its slots through this map from the full pool's.
        slot_map = pool.full_to_swa_index_mapping if in_window_pool(pool, layer) else None
        if save_kv_cache and k is not None:
            swa_loc = None if slot_map is None else slot_map[forward_batch.out_cache_loc]
            pool.set_kv_buffer(layer, pools.where_to_write(forward_batch, layer, swa_loc), k, v)

        is_causal = layer.attn_type == AttentionType.DECODER
        chunk_size = self._chunk_size if layer.use_irope else 0
        visibility = Visibility(is_causal, window_of(layer), chunk_size)
        if self._attention is None:
            sequences = sequences_of(
                self.req_to_token_pool.req_to_token,
                forward_batch.req_pool_indices,
                *_cached_and_new_lengths(forward_batch),
                nodes_mask(forward_batch),
            )
            self._attention = Attention(sequences)
        keys = pool.get_key_buffer(layer.layer_id)
        values = pool.get_value_buffer(layer.layer_id)
        output = self._attention(
            q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim),
            Layer(keys, values, visibility, layer.scaling, layer.logit_cap, sinks, slot_map),
        )
        return output.flatten(1)

    forward_decode = forward_extend


def _cached_and_new_lengths(forward_batch: ForwardBatch) -> tuple[Tensor, Tensor | int]:
    """Return how many tokens each request has in the cache, and how many this forward adds.

    SGLang's `seq_lens` includes the new tokens, except in a verify forward.
    """
    mode = forward_batch.forward_mode
    lengths = forward_batch.seq_lens
    if mode.is_target_verify():
        return lengths, forward_batch.spec_info.draft_token_num
    if mode.is_cuda_graph():
        # This is a decode or a diffusion forward, in which all requests add equally many tokens.
        width = len(forward_batch.input_ids) // len(lengths)
        return lengths - width, width
    return forward_batch.extend_prefix_lens, forward_batch.extend_seq_lens
