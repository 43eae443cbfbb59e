"""One optimiser step, shared out among the processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sglang_lilicorr.kernels.hardware import has_fast_bfloat16
from sglang_lilicorr.training.batches import Sample, Samples, block_labels
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.initialise import STREAM_WRITERS
from sglang_lilicorr.training.objective import Labels, drafter_loss, slot_decay
from sglang_lilicorr.training.optimizer import Soap
from sglang_lilicorr.training.shards import Entry
from sglang_lilicorr.training.shortlist import Shortlist, ShortlistSampler

SAMPLES_PER_STEP = 16
SAMPLES_PER_FORWARD = 4
DISTILL = 0.5
WEIGHT_DECAY = 0.1
WARM_UP_STEPS = 30
DECAY_FROM = 0.3
"""The learning rate falls to zero in a straight line from this share of the budget."""
SHORTLIST_SIZE = 3000
TEACHER_FLOOR = math.log(0.005)
"""A token that the target gives this much is always on the shortlist."""
POLISH_FROM = 0.8
"""A CPU trains on whole blocks one step in eight, and from this share of the budget one in two.

Its other steps take the first half of a block, where nearly all accepted tokens are.
"""


class Stepper:
    def __init__(
        self, drafter: Drafter, entries: Sequence[Entry], learning_rate: float, seed: int
    ) -> None:
        self.drafter, self.samples = drafter, Samples(entries, seed)
        self._peak, self._seed = learning_rate, seed
        self._device = drafter.tap_scale.device
        kind = self._device.type
        self._mixed = kind == "cuda" or (kind == "cpu" and has_fast_bfloat16())
        shared = dist.is_initialized()
        self._rank, self._world = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
        # NCCL would stage the whole optimiser state on a GPU.
        self._hosts: Any = dist.new_group(backend="gloo") if self._world > 1 else None
        self.samples_per_step = self._world * math.ceil(SAMPLES_PER_STEP / self._world)
        config = drafter.config
        self._sampler = None
        is_large = config.vocab_size > 2 * SHORTLIST_SIZE and not config.draft_vocab_size
        if self._device.type == "cpu" and is_large:
            some = entries[:: len(entries) // 4096 + 1]
            self._sampler = ShortlistSampler(some, config.vocab_size, SHORTLIST_SIZE)
        # Each process keeps the optimiser's state for a share of the tensors.
        self._parameters = sorted(drafter.parameters(), key=lambda p: -p.numel())
        own = self._parameters[self._rank :: self._world]
        paces = _paces(drafter)
        groups = [{"params": [p], "pace": paces.get(p, 1.0)} for p in own]
        self._optimizer = Soap(groups, learning_rate, WEIGHT_DECAY, config.hidden_size)

    def step(self, number: int, first_sample: int, progress: float) -> float:
        """Train on the samples from `first_sample`, and return their mean loss."""
        slots = self.drafter.config.num_slots
        if self._device.type == "cpu" and number % (8 if progress < POLISH_FROM else 2):
            slots = max(1, slots // 2)
        # In runs, so that 1, 2 or 4 processes put the same samples into one forward.
        count = self.samples_per_step // self._world
        mine = range(first_sample + self._rank * count, first_sample + (self._rank + 1) * count)
        total = torch.zeros((), device=self._device)
        for at in range(0, len(mine), SAMPLES_PER_FORWARD):
            chunk = mine[at : at + SAMPLES_PER_FORWARD]
            loss = self._loss([self.samples[n] for n in chunk], slots, chunk[0])
            loss = loss * len(chunk) / self.samples_per_step
            loss.backward()
            total += loss.detach()
        if self._world > 1:
            for tensor in (total, *(p.grad for p in self._parameters if p.grad is not None)):
                dist.all_reduce(tensor)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        share = min((number + 1) / WARM_UP_STEPS, 1.0) * min((1 - progress) / (1 - DECAY_FROM), 1.0)
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak * share * group["pace"]
        self._optimizer.step()
        self.drafter.zero_grad()
        if self._world > 1:
            for index, parameter in enumerate(self._parameters):
                dist.broadcast(parameter.detach(), index % self._world)
        return float(total)

    def optimizer_state(self) -> dict[int, Any]:
        """In the first process: all shares, by tensor, so that other devices may resume."""
        state = self._optimizer.state
        own = {i: _moved(state[p], "cpu") for i, p in enumerate(self._parameters) if p in state}
        shares = [own] * self._world
        if self._world > 1:
            dist.gather_object(own, None if self._rank else shares, 0, self._hosts)
        return {index: value for share in shares for index, value in share.items()}

    def load_optimizer_state(self, saved: dict[int, Any]) -> None:
        for index, value in saved.items():
            if index % self._world == self._rank:
                self._optimizer.state[self._parameters[index]] = _moved(value, self._device)

    def _loss(self, samples: Sequence[Sample], slots: int, stream: int) -> Tensor:
        labels, device = block_labels(samples, slots), self._device
        shortlist = self._shortlist(labels, stream)
        bonus_tokens = torch.cat([answer.tokens[anchors] for answer, anchors, _ in samples]).to(
            device
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=self._mixed):
            contexts = [self.drafter.context(a.aux_hidden[: len(at)], at) for a, _, at in samples]
            anchors = [sample.anchors.to(device) for sample in samples]
            draft = self.drafter(contexts, anchors, bonus_tokens, slots, shortlist)
        labels = Labels(*(field.to(device) for field in labels))
        config = self.drafter.config
        decay = slot_decay(config.block_size) if slots == config.num_slots else None
        return drafter_loss(draft, labels, decay, DISTILL, (shortlist or self.drafter).columns)

    def _shortlist(self, labels: Labels, stream: int) -> Shortlist | None:
        if self._sampler is None:
            return None
        likely = labels.top_ids[labels.top_log_probs > TEACHER_FLOOR]
        generator = torch.Generator().manual_seed(self._seed * 1_000_003 + stream)
        return self._sampler.draw(torch.cat([labels.tokens.flatten(), likely]), generator)


def learning_rate(width: int, adapting: bool) -> float:
    """2e-3 at a width of 576, falling with the width; less for weights that are already good."""
    return min(2e-3 * (576 / width) ** 0.75, 5e-3) * (0.5 if adapting else 1)


def _paces(drafter: Drafter) -> dict[Tensor, float]:
    """Matrices that write into the stream move in proportion to their starting size."""
    return {
        weight: float((weight.detach().std() * math.sqrt(3 * weight.shape[1])).clamp(0.01, 1))
        for name, weight in drafter.backbone.named_parameters()
        if name.endswith(STREAM_WRITERS)
    }


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
