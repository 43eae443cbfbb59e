"""The drafting side of a step on random inputs, by default at Qwen3-8B's shapes.

Needs only torch and Triton. Each stage reads the results that the earlier ones left in `state`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import torch

from sglang_lilicorr.checkpoint.config import DrafterConfig, HeadConfig
from sglang_lilicorr.kernels import top_k
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.tree import accept, growth, layout, lookup
from sglang_lilicorr.tree.lattice import from_scores

_HOMES = {
    "top_k": top_k,
    "find": lookup,
    "graft": lookup,
    "grow": growth,
    "lay_out": layout,
    "accept": accept,
}
KERNELS = SimpleNamespace(**{name: getattr(home, name) for name, home in _HOMES.items()})
TWINS = SimpleNamespace(**{name: getattr(home, f"{name}_torch") for name, home in _HOMES.items()})
STAGES = ("top_k", "head", "find", "graft", "grow", "lay_out", "accept")


@dataclass(frozen=True)
class Sizes:
    hidden: int = 4096
    vocab: int = 151_936
    block: int = 16
    topk: int = 8
    head_width: int = 1024
    context: int = 2048
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16


@cache
def _weights(sizes: Sizes) -> tuple[LiLiCorrHead, torch.Tensor]:
    """The head, and its projected token table."""
    head = HeadConfig(
        candidate_topk=sizes.topk,
        hidden_size=sizes.head_width,
        num_layers=2,
        num_heads=8,
        mlp_ratio=2.0,
        factor_dim=sizes.head_width,
        vector_eps=1e-4,
        logit_scale=8.0,
    )
    backbone = ("intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
    unused = (*backbone, "num_key_value_heads", "max_position_embeddings", "rope_theta")
    config = DrafterConfig(
        block_size=sizes.block,
        hidden_size=sizes.hidden,
        vocab_size=sizes.vocab,
        rms_norm_eps=1e-6,
        mask_token_id=0,
        target_layer_ids=(),
        head=head,
        **dict.fromkeys(unused, 1),
    )
    table = torch.randn(sizes.vocab, sizes.head_width, device=sizes.device, dtype=sizes.dtype)
    return LiLiCorrHead(config).requires_grad_(False).to(sizes.device, sizes.dtype), table


class Rig:
    def __init__(self, requests: int, width: int, sizes: Sizes) -> None:
        self.requests, self.width, self.sizes = requests, width, sizes
        self.head, self.table = _weights(sizes)
        self.places = self.head.places(sizes.block - 1)
        self.inputs = self._random_inputs()
        self.state = SimpleNamespace()
        cells = self.table.new_ones(requests * width * width, dtype=torch.uint8)
        self.mask = layout.TreeMask(cells, spans_prefix=False)

    def _random_inputs(self) -> SimpleNamespace:
        sizes, requests, slots = self.sizes, self.requests, self.sizes.block - 1
        columns = sizes.context + self.width
        with torch.device(sizes.device):
            # The likely tokens and the context share a few ids, so that they often agree.
            logits = torch.randn(requests * slots, sizes.vocab)
            logits[:, :6] += 12 + 3 * torch.randn(len(logits), 6)
            return SimpleNamespace(
                logits=logits.to(sizes.dtype),
                hidden=torch.randn(requests, slots, sizes.hidden, dtype=sizes.dtype),
                last_hidden=torch.randn(requests, sizes.hidden, dtype=sizes.dtype),
                slot_tokens=torch.randint(4, (requests * columns,)),
                slot_table=torch.randperm(requests * columns).view(requests, -1).int(),
                rows=torch.randperm(requests),
                lengths=torch.randint(sizes.context // 2, sizes.context, (requests,)),
                bonus_tokens=torch.randint(4, (requests,)),
                target_tokens=torch.randint(4, (requests, self.width)),
                slots=torch.randperm(requests * self.width).view(requests, -1),
            )

    def new_inputs(self) -> None:
        """In place, as a graph needs them."""
        for name, value in vars(self._random_inputs()).items():
            getattr(self.inputs, name).copy_(value)

    def result(self, stage: str, ops: SimpleNamespace) -> tuple[torch.Tensor, ...]:
        given, state, width = self.inputs, self.state, self.width
        match stage:
            case "top_k":
                return ops.top_k(given.logits, self.sizes.topk)
            case "head":
                tokens, logits, log_partition = state.top_k
                shape = (self.requests, -1, self.sizes.topk)
                tokens, marginals = tokens.view(shape), (logits - log_partition).view(shape)
                inputs = self.table[tokens], marginals, given.hidden, given.last_hidden
                return from_scores(tokens, marginals, self.head.score(*inputs, self.places))
            case "find":
                context = given.slot_tokens, given.slot_table, given.rows, given.lengths
                return ops.find(*context, max(width, self.sizes.block) - 1)
            case "graft":
                return ops.graft(state.head, state.find)
            case "grow":
                return ops.grow(given.bonus_tokens, state.graft, width, self.sizes.topk)
            case "lay_out":
                return ops.lay_out(state.grow, width, given.lengths, self.mask)
        return ops.accept(state.grow, given.target_tokens, given.slots, given.lengths)

    def run(self, ops: SimpleNamespace = KERNELS, stages: tuple[str, ...] = STAGES) -> None:
        for stage in stages:
            setattr(self.state, stage, self.result(stage, ops))

    def bytes_moved(self, stage: str) -> int:
        """What the stage cannot avoid reading and writing."""
        given, state = self.inputs, self.state
        read = {
            "top_k": [given.logits],
            "head": [p for name, p in self.head.named_parameters() if "token_proj" not in name],
            "find": [given.slot_tokens, given.slot_table],
            "graft": state.head,
            "grow": [],
            "lay_out": state.grow,
            "accept": state.grow,
        }[stage]
        return sum(tensor.nbytes for tensor in (*read, *getattr(state, stage)))


def captured(function: Callable[[], None]) -> Callable[[], None]:
    """`function` as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay
