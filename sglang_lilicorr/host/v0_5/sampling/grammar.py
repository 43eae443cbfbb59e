"""A grammar's mask at every node. The host walks the tree while the device verifies it."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask
from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree, links_of
from sglang_lilicorr.host.patching import Hooks

logger = logging.getLogger(__name__)

Barrier = Callable[[], None]
"""Advances the grammars over the step before, whose result the scheduler has not yet read."""


class Grammars:
    def __init__(self, batch: Any, tree: Tree, barrier: Barrier | None) -> None:
        """Starts the tree's copy to the host, so it goes before the verify forward."""
        self._batch, self._barrier = batch, barrier
        self._tree = GrammarTree.from_device(*links_of(tree.parents), tree.tokens.contiguous())

    def apply(self, logits: Tensor) -> None:
        """To `logits` [N * Q, V]."""
        mask = build_grammar_vocab_mask(
            reqs=self._batch.reqs,
            tree=self._tree,
            sampling_info=self._batch.sampling_info,
            device=logits.device,
            barrier=self._barrier,
        )
        if mask is not None:
            mask.apply(logits)


def _fail_alone(
    original: Callable[..., None],
    children: Tensor,
    siblings: Tensor,
    tokens: Tensor,
    grammar: BaseGrammarObject,
    masks: Tensor,
    **kwargs: int,
) -> None:
    """A grammar that raises an error allows no token, which ends its request."""
    try:
        original(children, siblings, tokens, grammar, masks, **kwargs)
    except Exception:
        logger.exception("A request's grammar has failed.")
        masks.zero_()


HOOKS: Hooks = {"sglang.srt.speculative.spec_utils.traverse_tree": _fail_alone}
