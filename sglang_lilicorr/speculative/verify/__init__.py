"""One strategy for each kind of target layer: how it sees a draft, and how it commits a path."""

from sglang_lilicorr.interfaces import LayerKind
from sglang_lilicorr.speculative.verify import chains, trees
from sglang_lilicorr.speculative.verify.strategy import Strategy

STRATEGIES: dict[LayerKind, type[Strategy]] = {
    LayerKind.FULL_ATTENTION: trees.Attention,
    LayerKind.SLIDING_WINDOW: trees.Attention,
    LayerKind.LATENT_ATTENTION: trees.Attention,
    LayerKind.RECURRENT: trees.Recurrent,
    LayerKind.OTHER_RECURRENT: chains.StateForEachNode,
    LayerKind.SPARSE_ATTENTION: chains.SparseAttention,
}
