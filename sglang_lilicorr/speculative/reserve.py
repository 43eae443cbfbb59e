"""The memory that we take beyond stock's, after the KV pool is sized. The pool leaves it free."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.drafting.chunks import ROWS
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.patching import Hooks
from sglang_lilicorr.host.v0_5.attention.choice import step_backends
from sglang_lilicorr.host.v0_5.launch import staging

logger = logging.getLogger(__name__)

_MIB = 1 << 20
_GRAPH_BYTES = 2 * _MIB
"""The driver's own, for a graph. SGLang allows as much for each request of its largest."""
_BACKEND_BYTES = 48 * _MIB
"""A width's own workspaces. FlashInfer's are the largest."""
_CHUNK_COPIES = 4


class Demand(NamedTuple):
    """What sizes our buffers, on one rank."""

    widths: Sequence[int]
    block: int
    """Stock's one width."""
    requests: int
    graph_sizes: Sequence[int]
    context: int
    vocab: int
    hidden: int
    taps: int
    heads: int
    head_dim: int
    backend: str

    def extra_bytes(self) -> int:
        widest, captured = max(self.widths), max(self.graph_sizes, default=0)
        # In 16 bits inside the graph, and in 32 outside it.
        logits = 6 * self.vocab * max(0, widest - self.block) * self.requests
        sampling = 4 * self.vocab * _CHUNK_COPIES * min(max(ROWS, widest), widest * self.requests)
        tokens = captured * max(0, sum(self.widths) - self.block)
        inputs = 2 * self.hidden * (tokens * (1 + self.taps) + (self.requests + 1) * widest)
        others = (len(self.widths) - 1) * (_BACKEND_BYTES + len(self.graph_sizes) * _GRAPH_BYTES)
        if self.backend == "triton":  # Its mask spans the context, and it keeps eight splits.
            others += (self.requests + 1) * widest * self.context
            others += 4 * 8 * tokens * self.heads * (self.head_dim + 1)
        return logits + sampling + inputs + others


def demand_of(server_args: ServerArgs, widths: Sequence[int]) -> Demand:
    args, target = resolving_view(server_args), model_config_of(server_args)
    graphs, requests = args.cuda_graph_config.decode, args.max_running_requests
    sizes = () if graphs.backend == Backend.DISABLED else graphs.bs
    return Demand(
        widths=widths,
        block=args.speculative_num_steps + 1,
        requests=requests,
        graph_sizes=sorted({min(size, requests) for size in sizes}),
        context=target.context_len,
        vocab=target.vocab_size,
        hidden=target.hidden_size,
        taps=len(staging.settings(args.speculative_draft_model_path).target_layer_ids),
        heads=target.num_attention_heads // args.tp_size,
        head_dim=target.head_dim,
        backend=step_backends(server_args).verify,
    )


def hooks(demand: Demand) -> Hooks:
    def leave_room(
        original: Callable[..., int], pools: KVCacheConfigurator, *args: object, **kwargs: object
    ) -> int:
        available, extra = original(pools, *args, **kwargs), demand.extra_bytes()
        if extra >= available:
            raise LiLiCorrError(
                f"Trees of {max(demand.widths)} tokens for {demand.requests} requests need "
                f"{extra / _MIB:.0f} MiB, which leaves none for the KV cache. Raise "
                "--mem-fraction-static, or lower --max-running-requests or "
                "--speculative-num-draft-tokens."
            )
        logger.info("LILICORR keeps %.0f MiB out of the KV pool for its trees.", extra / _MIB)
        return available - extra

    target = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
    return {target + "._profile_available_bytes": leave_room}
