"""A grammar's mask at every node. The host walks the tree while the device verifies it."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask
from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree, links_of

Barrier = Callable[[], None]
"""Advances the grammars over the step before, whose result the scheduler has not yet read."""


class Grammars:
    def __init__(self, batch: Any, tree: Tree, barrier: Barrier | None) -> None:
        """Starts the tree's copy to the host, so it goes before the verify forward."""
        self._batch, self._barrier = batch, barrier
        self._tree = GrammarTree.from_device(*links_of(tree.parents), tree.tokens.contiguous())

    def apply(self, logits: Tensor) -> None:
        """To `logits` [N * Q, V]."""
        reqs = self._batch.reqs
        mask = build_grammar_vocab_mask(
            reqs=reqs,
            tree=self._tree,
            sampling_info=self._batch.sampling_info,
            device=logits.device,
            barrier=self._barrier,
        )
        if mask is None:
            return
        mask.apply(logits)
        if any(req.sampling_params.min_new_tokens for req in reqs):
            # A branch where the grammar must end too early has no token left. That stops a sampler.
            logits.masked_fill_(logits.amax(-1, keepdim=True) == -torch.inf, 0.0)
