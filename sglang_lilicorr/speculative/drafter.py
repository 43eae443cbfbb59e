"""Proposes a step's trees: the backbone's forward, then head, lookup, calibration and growth."""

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
from sglang_lilicorr.tree.edges import calibrate
from sglang_lilicorr.tree.growth import Tree, chain, grow_into
from sglang_lilicorr.tree.lattice import Lattice, lattice_for
from sglang_lilicorr.tree.lookup import graft

_STEPS_PER_UPDATE = 16
"""Calibration's weights are updated once the samples of this many steps have been collected."""
_SAMPLES_PER_STEP = 8
"""At most this many requests of a step become calibration samples."""


class Draft(NamedTuple):
    """Holds a batch's trees, as views of buffers that the next draft overwrites."""

    tree: Tree
    """It is at least as wide as the step."""
    edges: Edges | None = None
    """The uncalibrated lattice that the tree grew from. A step without a draft has none."""


class Drafter:
    """Grows a tree for each request, and calibrates its probabilities on what the target draws.

    It always grows the widest tree. The first nodes of that are the best narrower tree, so one
    captured graph serves steps of every width.
    """

    def __init__(
        self, config: SpeculativeConfig, runner: DraftRunner, state: DraftState, ranks: Ranks
    ) -> None:
        self._config = config
        self._runner = runner
        self._state = state
        self._ranks = ranks
        shape = config.shape
        topk = config.drafter.topk
        rows = len(runner.slot_table)
        # Lookup adds a candidate to each slot, and can fill a whole tree with one chain.
        columns = topk + config.uses_lookup
        reach = shape.width - 1 if config.uses_lookup else shape.depth
        self._reach = reach
        # A captured graph can only hand out its results by writing them to fixed addresses.
        with torch.device(runner.device):
            self._tree = chain(torch.zeros(rows, shape.width, dtype=torch.long))
            self._roots = chain(torch.zeros(rows, 1, dtype=torch.long))
            self._edges = Edges(
                tokens=torch.zeros(rows, reach, columns, dtype=torch.long),
                log_probs=torch.zeros(rows, reach, columns, columns),
                marginals=torch.zeros(rows, reach, columns),
                noise=torch.zeros(rows, reach, columns),
                request_features=torch.zeros(rows, 2),
            )
            self.calibration = Calibration(shape.depth, reach, topk, config.uses_lookup)
        self._calibration_samples: list[tuple[Tensor, ...]] = []
        """For each step: the fields of its `Edges`, the target's tokens and the paths' lengths."""
        runner.on_forward(self._grow_trees)

    def propose(self, batch: Batch, width: int) -> Draft:
        """Run the drafter on a block of the bonus token and masks, unless `width` is 1."""
        bonus_tokens = batch.spec_info.bonus_tokens
        if width > 1:
            slots = read_slots(batch, self._config.draft_tokens, self._config.shape.width)
            block = bonus_tokens.new_full(slots.ids.shape, self._config.drafter.mask_token_id)
            block[:, 0] = bonus_tokens
            positions = self._state.draft_positions(slots.positions.flatten(), slots.rows)
            self._runner.forward(block.flatten(), positions, slots)  # It ends in `_grow_trees`.
        return self.last_draft(width, bonus_tokens)

    @torch.no_grad()
    def _grow_trees(self, block: ForwardInputs, hidden: Tensor) -> None:
        """Turn the backbone's output into trees. This is part of the draft's graph."""
        config = self._config
        slot_hidden = slot_rows(hidden.unflatten(0, (-1, config.draft_tokens)), config.drafter)
        slot_hidden, last_hidden = self._state.head_inputs(slot_hidden, block.req_pool_indices)
        bonus_tokens = block.input_ids[:: config.draft_tokens]
        # Of a step's tokens only the bonus token can be new to the drafter. The accepted ones came
        # from the shortlist or from lookup.
        self._state.add_to_shortlist(bonus_tokens, block.req_pool_indices)
        proposal = self._runner.propose(slot_hidden, last_hidden, bonus_tokens)
        lattice = lattice_for(proposal, config.shape.fanout)
        # A rounding difference between ranks must not make them grow different trees.
        lattice = Lattice(*map(self._ranks.tp_broadcast, lattice))
        # A chain keeps the head's order, so calibration must not see the marginals there.
        marginals = self._ranks.tp_broadcast(proposal.marginals) if config.shape.is_tree else None

        match_lengths = None
        if config.uses_lookup:
            match = self._state.look_up(block, self._reach)
            lattice = graft(lattice, match)
            match_lengths = match.lengths

        edges = Edges(*_first_rows(self._edges, len(bonus_tokens)))
        evidence = self._state.evidence(block, marginals, match_lengths)
        calibrated = calibrate(self.calibration, lattice, evidence, edges)
        tree = Tree(*_first_rows(self._tree, len(bonus_tokens)))
        grow_into(tree, bonus_tokens, calibrated, config.shape.fanout)

    def last_draft(self, width: int, bonus_tokens: Tensor) -> Draft:
        """Return what the latest forward left in the buffers. At width 1, return only roots."""
        requests = len(bonus_tokens)
        if width == 1:
            roots = Tree(*_first_rows(self._roots, requests))
            return Draft(roots._replace(tokens=bonus_tokens.unsqueeze(1)))
        tree = Tree(*_first_rows(self._tree, requests))
        return Draft(tree, Edges(*_first_rows(self._edges, requests)))

    def learn(self, reqs: list[Request], edges: Edges, accepted: AcceptResult) -> None:
        """Keep a few requests' lattices and tokens as samples. Every few steps, calibrate on them.

        All requests share the calibration, so a salted request is never a sample.
        """
        if not self._config.calibrates:
            return
        unsalted_rows = (row for row, req in enumerate(reqs) if not is_salted(req))
        rows = list(islice(unsalted_rows, _SAMPLES_PER_STEP))
        if not rows:
            return
        drawn = F.pad(accepted.tokens, (0, self._reach - accepted.tokens.shape[1]))
        self._calibration_samples.append(_copy_rows((*edges, drawn, accepted.lengths), rows))
        if len(self._calibration_samples) == _STEPS_PER_UPDATE:
            self._update_calibration()

    def _update_calibration(self) -> None:
        by_field = zip(*self._calibration_samples, strict=True)
        *edge_fields, drawn, lengths = map(torch.cat, by_field)
        self.calibration.learn(Edges(*edge_fields), drawn, lengths)
        self._ranks.tp_broadcast(self.calibration.weights)
        self._calibration_samples.clear()


def _first_rows(buffers: tuple[Tensor, ...], count: int) -> list[Tensor]:
    return [buffer[:count] for buffer in buffers]


def _copy_rows(tensors: tuple[Tensor, ...], rows: list[int]) -> tuple[Tensor, ...]:
    """Copy these ascending `rows` of each tensor."""
    if rows[-1] < len(rows):
        # They are the first rows, so a slice does it, and no index has to be uploaded.
        return tuple(tensor[: len(rows)].clone() for tensor in tensors)
    index = upload(rows, tensors[0].device)
    return tuple(tensor[index] for tensor in tensors)
