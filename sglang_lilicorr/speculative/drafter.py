"""The draft side of a step: block forward, head, lookup and tree."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.drafting.lookup import graft
from sglang_lilicorr.drafting.rejection import Proposal, sample_chain
from sglang_lilicorr.drafting.tree import Tree, chain, grow
from sglang_lilicorr.drafting.width import Mode
from sglang_lilicorr.host.api import Batch, DraftRunner, ForwardInputs, Ranks
from sglang_lilicorr.model.embedding import slot_rows
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.speculative.slots import read_slots
from sglang_lilicorr.speculative.state import DraftState


class Draft(NamedTuple):
    """Its tensors hold until the next draft."""

    tree: Tree
    """At least as wide as the step."""
    lattice: Lattice | None = None
    """None in a step without a draft."""
    proposal: Proposal | None = None
    """What a sampled chain was drawn from."""


class Drafter:
    """It always grows the widest tree, whose first nodes are the best narrower one."""

    def __init__(
        self, config: SpeculativeConfig, runner: DraftRunner, state: DraftState, ranks: Ranks
    ) -> None:
        self._config, self._runner, self._state, self._ranks = config, runner, state, ranks
        rows, shape = len(runner.slot_table), config.shape
        columns = config.drafter.topk + config.uses_lookup
        with torch.device(runner.device):  # A graph's results must land at fixed addresses.
            self._tree = chain(torch.zeros(rows, shape.width, dtype=torch.long))
            self._lattice = Lattice(
                torch.zeros(rows, shape.depth, columns, dtype=torch.long),
                torch.zeros(rows, shape.depth, columns, columns, dtype=torch.float32),
            )
        runner.on_forward(self._grow_trees)

    def propose(self, batch: Batch, mode: Mode) -> Draft:
        bonus_tokens = batch.spec_info.bonus_tokens
        if mode.width > 1:
            slots = read_slots(batch, self._config.draft_tokens, self._config.shape.width)
            block = bonus_tokens.new_full(slots.ids.shape, self._config.drafter.mask_token_id)
            block[:, 0] = bonus_tokens
            positions = self._state.draft_positions(slots.positions.flatten(), slots.rows)
            self._runner.forward(block.flatten(), positions, slots)
        return self.last_draft(batch, mode, bonus_tokens)

    def last_draft(self, batch: Batch, mode: Mode, bonus_tokens: Tensor) -> Draft:
        """What the latest forward has left in the buffers."""
        tree = Tree(*(part[: len(bonus_tokens)] for part in self._tree))
        if mode.width == 1:
            return Draft(tree.first(1)._replace(tokens=bonus_tokens.unsqueeze(1)))
        lattice = Lattice(*(part[: len(bonus_tokens)] for part in self._lattice))
        if not mode.sampled:
            return Draft(tree, lattice)
        uniforms = torch.rand_like(lattice.log_probs[:, : mode.width - 1, 0])
        noise = batch.sampling_info.temperatures, self._ranks.tp_broadcast(uniforms)
        tree, proposal = sample_chain(bonus_tokens, lattice, mode.width, *noise)
        return Draft(tree, lattice, proposal)

    @torch.no_grad()
    def _grow_trees(self, block: ForwardInputs, hidden: Tensor) -> None:
        """Inside the draft's graph."""
        config, shape = self._config, self._config.shape
        slot_hidden = slot_rows(hidden.unflatten(0, (-1, config.draft_tokens)), config.drafter)
        last_hidden = self._state.last_hidden(block.req_pool_indices)
        bonus_tokens = block.input_ids[:: config.draft_tokens]
        lattice = self._runner.lattice(slot_hidden, last_hidden, bonus_tokens)
        lattice = Lattice(*map(self._ranks.tp_broadcast, lattice))
        if config.uses_lookup:
            lattice = graft(lattice, self._state.look_up(block, shape.width - 1))
        tree = grow(bonus_tokens, lattice, shape.width, shape.fanout)
        for buffer, part in zip((*self._tree, *self._lattice), (*tree, *lattice), strict=True):
            corner = tuple(map(slice, map(min, buffer.shape, part.shape)))
            buffer[corner].copy_(part[corner])
