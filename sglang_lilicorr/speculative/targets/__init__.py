"""One strategy for each kind of target layer: how it sees a draft, and how it commits a path."""

from sglang_lilicorr.host.api import LayerKind
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.targets import chains, tree
from sglang_lilicorr.speculative.targets.strategy import Strategy

STRATEGIES: dict[LayerKind, type[Strategy]] = {
    LayerKind.FULL_ATTENTION: tree.MaskedTree,
    LayerKind.RECURRENT: chains.Recurrent,
    LayerKind.SLIDING_WINDOW: chains.SlidingWindow,
    LayerKind.LATENT_ATTENTION: chains.LatentAttention,
    LayerKind.SPARSE_ATTENTION: chains.SparseAttention,
}


def strategy_for(kind: LayerKind, shape: DraftShape) -> type[Strategy]:
    """A target that could take a tree takes a plain chain if the launch asks for one."""
    own = STRATEGIES[kind]
    return own if shape.is_tree or own.why_no_tree else Strategy
