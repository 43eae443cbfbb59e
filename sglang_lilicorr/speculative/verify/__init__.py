"""Has a strategy for each kind of target layer: how it is shown a draft, and how it keeps a path.

`strategy` has the base class. `trees` and `chains` have the kinds that can verify a tree, and those
that can verify only a chain.
"""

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
