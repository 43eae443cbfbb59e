"""The draft side of a step: block forward, head, lookup, calibration and tree."""

from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.interfaces import Batch, DraftRunner, ForwardInputs, Ranks, Request, is_salted
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.model.embedding import slot_rows
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.speculative.slots import read_slots
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.calibration import Calibration, Edges
from sglang_lilicorr.tree.growth import Tree, chain, grow
from sglang_lilicorr.tree.lattice import Lattice
from sglang_lilicorr.tree.lookup import graft

_LESSON_STEPS, _LESSON_REQUESTS = 16, 8


class Draft(NamedTuple):
    """Its tensors hold until the next draft."""

    tree: Tree
    """At least as wide as the step."""
    edges: Edges | None = None
    """None in a step without a draft."""


class Drafter:
    """It always grows the widest tree, whose first nodes are the best narrower one."""

    def __init__(
        self, config: SpeculativeConfig, runner: DraftRunner, state: DraftState, ranks: Ranks
    ) -> None:
        self._config, self._runner, self._state, self._ranks = config, runner, state, ranks
        rows, shape, topk = len(runner.slot_table), config.shape, config.drafter.topk
        reach = self._reach = shape.width - 1 if config.uses_lookup else shape.depth
        columns = topk + config.uses_lookup
        with torch.device(runner.device):  # A graph's results must land at fixed addresses.
            self._tree = chain(torch.zeros(rows, shape.width, dtype=torch.long))
            self._edges = Edges(
                torch.zeros(rows, reach, columns, dtype=torch.long),
                torch.zeros(rows, reach, columns, columns),
                torch.zeros(rows, reach, columns),
                torch.zeros(rows, 2),
            )
            self.calibration = Calibration(shape.depth, reach, topk, config.uses_lookup)
        self._lessons: list[tuple[Tensor, ...]] = []
        runner.on_forward(self._grow_trees)

    def propose(self, batch: Batch, width: int) -> Draft:
        bonus_tokens = batch.spec_info.bonus_tokens
        if width > 1:
            slots = read_slots(batch, self._config.draft_tokens, self._config.shape.width)
            block = bonus_tokens.new_full(slots.ids.shape, self._config.drafter.mask_token_id)
            block[:, 0] = bonus_tokens
            positions = self._state.draft_positions(slots.positions.flatten(), slots.rows)
            self._runner.forward(block.flatten(), positions, slots)
        return self.last_draft(width, bonus_tokens)

    def last_draft(self, width: int, bonus_tokens: Tensor) -> Draft:
        """What the latest forward has left in the buffers."""
        tree = Tree(*(part[: len(bonus_tokens)] for part in self._tree))
        if width == 1:
            return Draft(tree.first(1)._replace(tokens=bonus_tokens.unsqueeze(1)))
        return Draft(tree, Edges(*(part[: len(bonus_tokens)] for part in self._edges)))

    def learn(self, reqs: list[Request], edges: Edges, accepted: AcceptResult) -> None:
        """Keep a few unsalted requests' labelled edges. Every few steps, calibrate on them."""
        if not self._config.calibrates:
            return
        unsalted = (row for row, req in enumerate(reqs) if not is_salted(req))
        if not (rows := list(islice(unsalted, _LESSON_REQUESTS))):
            return
        drawn = F.pad(accepted.tokens, (0, self._reach - accepted.tokens.shape[1]))
        parts = *edges, drawn, accepted.lengths
        if rows[-1] < len(rows):  # They are the batch's first, which saves an upload.
            self._lessons.append(tuple(part[: len(rows)].clone() for part in parts))
        else:
            index = upload(rows, drawn.device)
            self._lessons.append(tuple(part[index] for part in parts))
        if len(self._lessons) == _LESSON_STEPS:
            *kept, drawn, lengths = map(torch.cat, zip(*self._lessons, strict=True))
            self.calibration.learn(Edges(*kept), drawn, lengths)
            self._ranks.tp_broadcast(self.calibration.weights)
            self._lessons.clear()

    @torch.no_grad()
    def _grow_trees(self, block: ForwardInputs, hidden: Tensor) -> None:
        """Inside the draft's graph."""
        config, shape = self._config, self._config.shape
        slot_hidden = slot_rows(hidden.unflatten(0, (-1, config.draft_tokens)), config.drafter)
        last_hidden = self._state.last_hidden(block.req_pool_indices)
        bonus_tokens = block.input_ids[:: config.draft_tokens]
        # All other new tokens came from the shortlist, or from lookup.
        self._state.see(bonus_tokens, block.req_pool_indices)
        lattice = self._runner.lattice(slot_hidden, last_hidden, bonus_tokens)
        lattice, matched = Lattice(*map(self._ranks.tp_broadcast, lattice)), bonus_tokens * 0
        if config.uses_lookup:
            match = self._state.look_up(block, self._reach)
            lattice, matched = graft(lattice, match), match.lengths
        noise, temperatures = self._state.noise(block, lattice.tokens)
        edges = Edges(*lattice, noise, torch.stack([temperatures, matched.float()], dim=1))
        tree = grow(bonus_tokens, self.calibration.apply(edges), shape.width, shape.fanout)
        for buffer, part in zip((*self._tree, *self._edges), (*tree, *edges), strict=True):
            buffer[: len(part)].copy_(part)
