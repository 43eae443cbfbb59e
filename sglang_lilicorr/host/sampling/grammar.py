"""A grammar's mask at every node. The host walks the tree while the device verifies it."""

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
    def __init__(self, batch: ScheduleBatch, tree: Tree, barrier: Barrier | None) -> None:
        """Starts the tree's copy to the host, so it goes before the verify forward."""
        self._batch, self._barrier = batch, barrier
        self._tree = names.HostTree.from_device(*links_of(tree.parents), tree.tokens.contiguous())

    def apply(self, logits: Tensor) -> None:
        """To `logits` [N * Q, V]."""
        mask = sampling.grammar_mask(self._batch, self._tree, logits.device, self._barrier)
        if mask is not None:
            mask.apply(logits)


@patch(names.TRAVERSE_TREE, remove_when="A grammar's error ends only its request.")
def _fail_alone(
    original: Original,
    children: Tensor,
    siblings: Tensor,
    tokens: Tensor,
    grammar: BaseGrammarObject,
    masks: Tensor,
    **kwargs: int,
) -> None:
    """A grammar's error would end the server. Here it allows no token, which ends its request."""
    try:
        original(children, siblings, tokens, grammar, masks, **kwargs)
    except Exception:
        logger.exception("A request's grammar has failed.")
        masks.zero_()
