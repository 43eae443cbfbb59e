"""What the drafter knows of each request: its KV, its tokens and its last hidden state."""

import torch
from torch import Tensor

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.lookup import Match, find
from sglang_lilicorr.host.api import Batch, DraftRunner, ForwardInputs, VerifySlots
from sglang_lilicorr.speculative import mrope
from sglang_lilicorr.speculative.config import SpeculativeConfig


class DraftState:
    """Its only writer, but that the commit kernel moves `slot_buffers` along with the target's.

    KV and tokens have the target's slot ids, so a prefix-cache hit is valid for all three.
    """

    def __init__(self, config: SpeculativeConfig, runner: DraftRunner) -> None:
        self._runner, self._slot_table = runner, runner.slot_table
        rows, size = len(runner.slot_table), config.drafter.hidden_size
        with torch.device(runner.device):
            self._tokens = torch.zeros(runner.slot_count, dtype=torch.long)
            # By request, not by batch row: a request keeps its own when the batch changes.
            self._last_hidden = torch.zeros(rows, size, dtype=runner.dtype)
            # One for all verify graphs, each of which would otherwise keep rows of its own.
            self._node_hidden = torch.empty(rows * config.shape.width, size, dtype=runner.dtype)
            self._shifts = torch.zeros(rows, 1, dtype=torch.long) if config.uses_mrope else None

    def write_prompt(
        self,
        batch: Batch,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        aux_hidden: Tensor,
        ends: Tensor,
    ) -> None:
        """After each chunk of a prefill, all flat. Each request's part stops at its `ends`."""
        if self._shifts is not None:
            each = list(map(mrope.shifts, batch.reqs, batch.prefix_lens, batch.extend_lens))
            both = torch.cat([*(one[:-1] for one in each), *(one[-1:] for one in each)])
            now, later = both.to(slots.device, non_blocking=True).split([len(slots), len(each)])
            self._shifts[batch.req_pool_indices, 0] = later
            positions = positions + now
        hidden = self._write(tokens, positions, slots, aux_hidden)
        self._last_hidden[batch.req_pool_indices] = hidden[ends - 1]

    def write_draft_kv(self, verify: ForwardInputs, aux_hidden: Tensor) -> Tensor:
        """For every node, inside the verify's graph. Return the nodes' hidden states.

        So a commit only moves slots, and the state is whole after steps without a draft.
        """
        positions = self.draft_positions(verify.positions, verify.req_pool_indices)
        hidden = self._write(verify.input_ids, positions, verify.out_cache_loc, aux_hidden)
        return self._node_hidden[: len(hidden)].copy_(hidden)

    def commit(self, slots: VerifySlots, node_hidden: Tensor, accepted: AcceptResult) -> None:
        self._last_hidden[slots.rows] = node_hidden[accepted.last]

    def look_up(self, draft: ForwardInputs, reach: int) -> Match:
        """The bonus tokens are not committed yet, so they are written first."""
        self._tokens[draft.out_cache_loc] = draft.input_ids
        return find(self._tokens, self._slot_table, draft.req_pool_indices, draft.seq_lens, reach)

    def slot_buffers(self) -> list[Tensor]:
        """All that has a row for each KV slot."""
        return [*self._runner.kv_buffers(), self._tokens]

    def last_hidden(self, rows: Tensor) -> Tensor:
        return self._last_hidden[rows]

    def text(self, rows: Tensor, columns: int) -> Tensor:
        """[N, columns]: the requests' tokens. Those past a committed length mean nothing."""
        return self._tokens[self._slot_table[rows, :columns]]

    def draft_positions(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The drafter's, for the target's flat `positions`. They differ after an image."""
        if self._shifts is None:
            return positions
        return (positions.view(len(rows), -1) + self._shifts[rows]).flatten()

    def _write(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, aux_hidden: Tensor
    ) -> Tensor:
        self._tokens[slots] = tokens
        return self._runner.write_kv(aux_hidden[: len(slots)], positions, slots)
