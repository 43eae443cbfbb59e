"""What the drafter knows of each request: its KV, tokens, last hidden state and noise."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from sglang_lilicorr.interfaces import (
    Batch,
    DraftRunner,
    ForwardInputs,
    Noise,
    Ranks,
    Request,
    VerifySlots,
    is_salted,
)
from sglang_lilicorr.kernels.commit import SlotBuffers, commit
from sglang_lilicorr.kernels.noise import noise_of
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.speculative import mrope
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.calibration import HOTTEST
from sglang_lilicorr.tree.lookup import Match, find

BACKLOG = 256
"""After so many tokens of steps without a draft, their KV is written."""
_MILLI = 1000


class DraftState:
    """Its only writer, but that the commit kernel moves `slot_buffers` along with the target's.

    KV and tokens have the target's slot ids, so a prefix-cache hit is valid for all three.
    Only a ring of KV has its own, and holds nothing of a cached prefix.
    """

    def __init__(self, config: SpeculativeConfig, runner: DraftRunner, ranks: Ranks) -> None:
        self._runner, self._slot_table, self._ranks = runner, runner.slot_table, ranks
        self._backlog: list[tuple[VerifySlots, Tensor, Tensor]] = []
        self._owed, self._vocab_size = 0, config.drafter.token_count
        is_moved = runner.has_ring and config.shape.is_tree
        self._ring = SlotBuffers(runner.kv_buffers()) if is_moved else None
        rows, size = len(runner.slot_table), config.drafter.hidden_size
        with torch.device(runner.device):
            self._tokens = torch.zeros(runner.slot_count, dtype=torch.long)
            # By request, not by batch row: a request keeps its own when the batch changes.
            self._last_hidden = torch.zeros(rows, size, dtype=runner.dtype)
            # One for all verify graphs, each of which would otherwise keep rows of its own.
            self._node_hidden = torch.empty(rows * config.shape.width, size, dtype=runner.dtype)
            self._noise = torch.zeros(rows, len(Noise._fields), dtype=torch.long)
            # False in the padding row, whose tokens may be left over from any request.
            self._is_unsalted = torch.zeros(rows, dtype=torch.bool)
            self._shifts = torch.zeros(rows, 1, dtype=torch.long) if config.uses_mrope else None

    def write_prompt(
        self,
        batch: Batch,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        own_slots: Tensor,
        aux_hidden: Tensor,
        ends: Tensor,
    ) -> None:
        """After each chunk of a prefill, all flat. Each request's part stops at its `ends`."""
        self.flush_backlog()  # The prompt may have slots or a row that a finished request had.
        if self._shifts is not None:
            each = list(map(mrope.shifts, batch.reqs, batch.prefix_lens, batch.extend_lens))
            both = torch.cat([*(one[:-1] for one in each), *(one[-1:] for one in each)])
            now, later = both.to(slots.device, non_blocking=True).split([len(slots), len(each)])
            self._shifts[batch.req_pool_indices, 0] = later
            positions = positions + now
        self._tokens[slots] = tokens
        self._see_prompts(batch, tokens)
        hidden = self._runner.write_kv(aux_hidden[: len(slots)], positions, own_slots)
        self._last_hidden[batch.req_pool_indices] = hidden[ends - 1]

    def write_text(self, req: Request, length: int) -> None:
        """The first tokens of a request whose KV may have come from elsewhere, without them."""
        ids = torch.from_numpy(np.array(req.full_untruncated_fill_ids[:length], dtype=np.int64))
        tokens = ids.clamp(0, self._vocab_size - 1).to(self._tokens.device, non_blocking=True)
        self._tokens[self._slot_table[req.kv.req_pool_idx, : len(tokens)]] = tokens
        if not is_salted(req):
            self._runner.add_to_shortlist(tokens)

    def adopt(self, req: Request, length: int, last_hidden: Tensor | None) -> None:
        """A request that another server has prefilled."""
        self.write_text(req, length)
        self._is_unsalted[req.kv.req_pool_idx].fill_(not is_salted(req))
        if last_hidden is not None:
            self._last_hidden[req.kv.req_pool_idx].copy_(last_hidden, non_blocking=True)
        if self._shifts is not None:
            self._shifts[req.kv.req_pool_idx].copy_(mrope.shifts(req, 0, 0), non_blocking=True)

    def see(self, tokens: Tensor, rows: Tensor) -> None:
        """Offer a token of each of these requests to the shortlist, which all requests share.

        A salted request's token becomes token 0, which is always listed and so changes nothing.
        """
        if self._runner.has_shortlist:
            self._runner.add_to_shortlist(tokens * self._is_unsalted[rows])

    def _see_prompts(self, batch: Batch, tokens: Tensor) -> None:
        if not self._runner.has_shortlist:
            return
        is_unsalted = [not is_salted(req) for req in batch.reqs]
        self._is_unsalted[batch.req_pool_indices] = upload(is_unsalted, tokens.device, torch.bool)
        if all(is_unsalted):
            self._runner.add_to_shortlist(tokens)
        elif any(is_unsalted):
            prompts = tokens[: sum(batch.extend_lens)].split(batch.extend_lens)
            self._runner.add_to_shortlist(torch.cat(list(compress(prompts, is_unsalted))))

    def _see_backlog(self, steps: Sequence[VerifySlots]) -> None:
        if self._runner.has_shortlist:
            slots = torch.cat([step.ids for step in steps])
            # A slot that was used again holds the token of the later request, which may be salted.
            tokens = self._tokens[slots[:, 0]] * ~_is_reused(slots)
            self.see(tokens, torch.cat([step.rows for step in steps]))

    def write_noise(self, rows: Tensor, noises: list[Noise]) -> None:
        table = [(seed, bins, round(_MILLI * min(heat, HOTTEST))) for seed, bins, heat in noises]
        self._noise[rows] = self._ranks.tp_broadcast(upload(table, rows.device))

    def write_draft_kv(self, verify: ForwardInputs, aux_hidden: Tensor) -> Tensor:
        """For every node, inside the verify's graph. Return the nodes' hidden states.

        So a commit only moves slots. A step without a draft puts all this off, and gets its aux
        hidden states back.
        """
        slots, rows = verify.out_cache_loc, verify.req_pool_indices
        self._tokens[slots] = verify.input_ids
        if len(slots) == len(rows):
            return aux_hidden
        positions = self.draft_positions(verify.positions, rows)
        own = self._runner.draft_slots(rows, verify.seq_lens, slots.view(len(rows), -1))
        hidden = self._runner.write_kv(aux_hidden[: len(slots)], positions, own.flatten())
        return self._node_hidden[: len(hidden)].copy_(hidden)

    def commit(self, slots: VerifySlots, hidden: Tensor, accepted: AcceptResult) -> None:
        """`hidden` is what `write_draft_kv` returned."""
        if slots.width > 1:
            self._last_hidden[slots.rows] = hidden[accepted.last]
            if self._ring is not None:
                ids = self._runner.draft_slots(slots.rows, slots.lengths, slots.ids)
                commit(self._ring, ids, ids.gather(1, accepted.nodes), accepted.lengths)
            return
        positions = self.draft_positions(slots.positions.flatten(), slots.rows)
        own = slots._replace(positions=positions, rows=slots.rows.clone())  # Another stream's.
        ids = self._runner.draft_slots(slots.rows, slots.lengths, slots.ids)
        self._backlog.append((own, ids, hidden[: len(positions)].clone()))
        self._owed += len(positions)

    def flush_backlog(self, beyond: int = 0) -> bool:
        """Write the KV that steps without a draft have put off, if over `beyond` tokens wait."""
        if self._owed <= beyond:
            return False
        steps, own_slots, aux_hidden = zip(*self._backlog, strict=True)
        self.drop_backlog()
        slots = torch.cat(own_slots)
        slots = slots[:, 0] * ~_is_reused(slots)  # The earlier token goes to the padding slot.
        positions = torch.cat([step.positions for step in steps])
        self._see_backlog(steps)
        hidden = self._runner.write_kv(torch.cat(aux_hidden), positions, slots)
        # Each request that still runs was in the last step.
        self._last_hidden[steps[-1].rows] = hidden[-len(steps[-1].rows) :]
        return True

    def drop_backlog(self) -> None:
        """The backlog, as when the KV cache is emptied."""
        self._backlog, self._owed = [], 0

    def noise(self, draft: ForwardInputs, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The target's noise for a lattice's `tokens`, and each request's temperature."""
        seeds, bins, heat = self._noise[draft.req_pool_indices].unbind(1)
        return noise_of(tokens, draft.seq_lens, seeds, bins), heat / _MILLI

    def look_up(self, draft: ForwardInputs, reach: int) -> Match:
        """The bonus tokens are not committed yet, so they are written first."""
        self._tokens[draft.out_cache_loc] = draft.input_ids
        return find(self._tokens, self._slot_table, draft.req_pool_indices, draft.seq_lens, reach)

    def slot_buffers(self) -> list[Tensor]:
        """All that has a row for each KV slot."""
        return [*(() if self._runner.has_ring else self._runner.kv_buffers()), self._tokens]

    def last_hidden(self, rows: Tensor) -> Tensor:
        return self._last_hidden[rows]

    def text(self, rows: Tensor, columns: int) -> Tensor:
        """[N, columns]: the requests' tokens. Those past a committed length mean nothing."""
        return self._tokens[self._slot_table[rows, :columns]]

    def pending_output_ids(
        self, req: Request, row: Tensor, length: int, bonus_token: int
    ) -> list[int]:
        """What overlap scheduling has yet to add to a request's `output_ids`. This syncs."""
        text = [*self.text(row.view(1), length)[0].tolist(), bonus_token]
        return text[len(req.origin_input_ids) + len(req.output_ids) :]

    def draft_positions(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The drafter's, for the target's flat `positions`. They differ after an image."""
        if self._shifts is None:
            return positions
        return (positions.view(len(rows), -1) + self._shifts[rows]).flatten()


def _is_reused(slots: Tensor) -> Tensor:
    """For each of `slots` [N, 1], whether it comes again later."""
    return (slots == slots.T).triu(1).any(1)
