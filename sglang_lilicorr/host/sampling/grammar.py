"""Applies a grammar's mask at every node. The host walks the tree while the device verifies."""

import logging

from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch import Tensor

from sglang_lilicorr.host.compat.installed import names, sampling
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.interfaces import Barrier
from sglang_lilicorr.tree.growth import Tree, links_of

logger = logging.getLogger(__name__)


class Grammars:
    """Masks the logits of one step's trees with the grammars of a batch's requests."""

    def __init__(self, batch: ScheduleBatch, tree: Tree, barrier: Barrier | None) -> None:
        """Start copying the tree to the host. Call this before the verify forward is launched."""
        self._batch = batch
        self._barrier = barrier
        self._tree = names.HostTree.from_device(*links_of(tree.parents), tree.tokens.contiguous())

    def apply(self, logits: Tensor) -> None:
        """Rule out the tokens in `logits` [N * Q, V] that each node's grammar state forbids."""
        mask = sampling.grammar_mask(self._batch, self._tree, logits.device, self._barrier)
        if mask is not None:
            mask.apply(logits)


@patch(names.TRAVERSE_TREE, remove_when="A grammar's error ends only its request in SGLang.")
def _fail_alone(
    original: Original,
    children: Tensor,
    siblings: Tensor,
    tokens: Tensor,
    grammar: BaseGrammarObject,
    masks: Tensor,
    **kwargs: int,
) -> None:
    """An error in one request's grammar would end the server.

    We let that grammar allow no token instead, which ends only its request.
    """
    try:
        original(children, siblings, tokens, grammar, masks, **kwargs)
    except Exception:
        logger.exception("A request's grammar has failed.")
        masks.zero_()
