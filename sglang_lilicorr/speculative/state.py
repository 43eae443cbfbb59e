"""What the drafter knows of each request: its KV, its tokens and its anchor."""

from typing import Any

import torch
from torch import Tensor

from sglang_lilicorr.drafting.lookup import Match, find
from sglang_lilicorr.host.v0_5.launch.targets import kv_buffers
from sglang_lilicorr.speculative.mrope import shifts


class DraftMemory:
    """KV and tokens have the target's slot ids, so a prefix-cache hit is valid for all three."""

    def __init__(self, runner: Any, is_mrope: bool) -> None:
        self._model, self._pool = runner.model, runner.token_to_kv_pool
        self._slot_table = runner.req_to_token_pool.req_to_token
        with torch.device(runner.device):
            self._tokens = torch.zeros(self._pool.size + self._pool.page_size, dtype=torch.long)
            # By request, not by batch row: a request keeps its anchor when the batch changes.
            self.anchors = torch.zeros(
                len(self._slot_table), self._model.config.hidden_size, dtype=runner.dtype
            )
            rows = len(self._slot_table)
            self._shifts = torch.zeros(rows, 1, dtype=torch.long) if is_mrope else None

    def temporal(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The drafter's positions for a step's flat `positions`."""
        if self._shifts is None:
            return positions
        return (positions.view(len(rows), -1) + self._shifts[rows]).flatten()

    def temporal_in_prefill(self, positions: Tensor, batch: Any) -> Tensor:
        if self._shifts is None:
            return positions
        each = list(map(shifts, batch.reqs, batch.prefix_lens, batch.extend_lens))
        both = torch.cat([*(one[:-1] for one in each), *(one[-1:] for one in each)])
        now, later = both.to(positions.device, non_blocking=True).split([len(positions), len(each)])
        self._shifts[batch.req_pool_indices, 0] = later
        return positions + now

    def write(self, taps: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Store what the target has just read and made of it, all flat. Return the context rows."""
        self._tokens[slots] = tokens
        return self._model.write_context(taps, positions, slots, self._pool)

    def slot_buffers(self) -> list[Tensor]:
        """All that has a row for each KV slot."""
        return [*kv_buffers(self._pool), self._tokens]

    def text(self, rows: Tensor, columns: int) -> Tensor:
        """[N, columns]: the requests' tokens. Those past a committed length mean nothing."""
        return self._tokens[self._slot_table[rows, :columns]]

    def look_up(self, block: Any, reach: int) -> Match:
        """`block` is the draft's forward batch, whose seeds are not committed yet."""
        self._tokens[block.out_cache_loc] = block.input_ids
        return find(self._tokens, self._slot_table, block.req_pool_indices, block.seq_lens, reach)
