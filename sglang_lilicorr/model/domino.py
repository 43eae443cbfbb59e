"""Domino's head: a GRU reads the drafts so far, and corrects the next slot's logits.

A lattice remembers one token, and the GRU all of them. So the head runs as a beam search, in which
each candidate keeps the state of the likeliest path that reaches it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig


class DominoHead(nn.Module):
    """Its tensors have their public names."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, state, self._topk = config.hidden_size, config.gru_hidden_dim, config.topk
        gates = {"weight_ih_l0": width, "weight_hh_l0": state}
        self.prefix_gru = nn.ParameterDict(
            {name: nn.Parameter(torch.zeros(3 * state, size)) for name, size in gates.items()}
        )
        self._parts = (
            nn.Linear(width + state, config.emb_dim, bias=False),
            nn.Linear(config.emb_dim, config.vocab_size, bias=False),
        )
        self.embed_proj = nn.Sequential(self._parts[0], nn.SiLU(), self._parts[1])

    def forward(
        self,
        pool: Tensor,
        marginals: Tensor,
        slot_hidden: Tensor,
        bonus_tokens: Tensor,
        embed: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The candidates' places [N, S, K] in `pool` [N, S, P], and their steps [N, S, K, K].

        The steps are log-probabilities within the pool. The first slot is not corrected.
        """
        (inner, outer), width = self._parts, slot_hidden.shape[-1]
        from_slots = F.linear(slot_hidden, inner.weight[:, :width])
        state = self._read(embed(bonus_tokens).unsqueeze(1), None)
        paths, places = marginals[:, 0].log_softmax(-1).topk(self._topk)
        chosen, steps = [places], [paths.unsqueeze(1).expand(-1, self._topk, -1)]
        for slot in range(1, pool.shape[1]):
            tokens = pool[:, slot - 1].gather(1, places)
            state = self._read(embed(tokens.flatten()).unflatten(0, tokens.shape), state)
            gist = F.silu(from_slots[:, slot, None] + F.linear(state, inner.weight[:, width:]))
            correction = gist @ outer.weight[pool[:, slot]].mT
            scores = (marginals[:, slot, None] + correction).log_softmax(-1)
            best, parents = (paths.unsqueeze(2) + scores).max(1)
            paths, places = best.topk(self._topk)
            state = state.gather(1, parents.gather(1, places).unsqueeze(2).expand_as(state))
            chosen.append(places)
            steps.append(scores.gather(2, places.unsqueeze(1).expand(-1, self._topk, -1)))
        return torch.stack(chosen, dim=1), torch.stack(steps, dim=1)

    def _read(self, embeds: Tensor, state: Tensor | None) -> Tensor:
        """One step of the GRU, which has no bias."""
        inputs, held = self.prefix_gru["weight_ih_l0"], self.prefix_gru["weight_hh_l0"]
        reset, keep, new = F.linear(embeds.to(inputs.dtype), inputs).chunk(3, dim=-1)
        if state is None:
            return (1 - keep.sigmoid()) * new.tanh()
        own_reset, own_keep, own_new = F.linear(state, held).chunk(3, dim=-1)
        new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
        return new + (keep + own_keep).sigmoid() * (state - new)
