"""Sets the weights that training starts from."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.hf_target.shared_weights import SharedWeights
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.initialise_head import start_as_marginals
from sglang_lilicorr.training.shards import Entry

_ANSWERS_READ = 64
"""At most this many answers, evenly spaced, are read."""
_USUAL_RANKS = 4
"""So many of the target's likeliest tokens at each position stand in for a head's candidates."""
_MOST_POSITIONS = 8192
LOGIT_SPREAD = 1.3
"""The standard deviation of an untrained drafter's logits."""
STREAM_WRITERS = ("o_proj.weight", "down_proj.weight")
"""The matrices whose output is added to the residual stream."""


@torch.no_grad()
def initialise(
    drafter: Drafter, target: SharedWeights, entries: Sequence[Entry], init: DrafterConfig | None
) -> None:
    """Start the parts of a drafter that `init`, the drafter it was copied from, did not have.

    The predictions of a drafter that was copied do not change.
    """
    entries = entries[:: len(entries) // _ANSWERS_READ + 1]
    if drafter.backbone.fc.weight.requires_grad:
        _scale_inputs(drafter, entries, fresh=init is None)
    if init is None:
        _start_backbone(drafter, target, entries[0])
    if init is None or init.head is None:
        _start_head(drafter, entries)


def _scale_inputs(drafter: Drafter, entries: Sequence[Entry], fresh: bool) -> None:
    sizes = _channel_sizes(entries).to(drafter.tap_scale)
    if not fresh:
        # The optimiser's steps have a fixed size, which suits weights with a standard deviation
        # of 1 / sqrt(inputs). `fc` is rescaled to that, and `tap_scale` undoes it in the input.
        fc = drafter.backbone.fc.weight
        sizes = sizes / ((fc * sizes).std() * fc.shape[1] ** 0.5)
        fc *= sizes
    drafter.tap_scale.copy_(1 / sizes)


def _channel_sizes(entries: Sequence[Entry]) -> Tensor:
    """Return the root mean square of each channel of the answers' aux hidden states."""
    squares = torch.zeros(())
    count = 0
    for entry in entries:
        answer = entry.read()
        rows = answer.aux_hidden[answer.start - 1 : -1].float()
        squares = squares + rows.square().sum(0)
        count += len(rows)
    return (squares / count).sqrt().clamp(min=1e-6)


def _start_backbone(drafter: Drafter, target: SharedWeights, example: Entry) -> None:
    # With the gain of the target's final norm, an untrained drafter would be far too confident.
    # A sample of the LM head's rows is enough to find the gain that gives `LOGIT_SPREAD`.
    some_rows = target.lm_head[:: drafter.config.vocab_size // 8192 + 1]
    drafter.backbone.norm.weight.fill_(LOGIT_SPREAD / some_rows.float().var(0).sum().sqrt())
    # The residual stream starts as the target's embeddings, which the layers must not drown out.
    # So where the embeddings are small, the matrices that add to the stream shrink in proportion.
    embedding_size = target.embedding(example.read().tokens.to(drafter.tap_scale.device)).std()
    for name, parameter in drafter.backbone.named_parameters():
        if name.endswith(STREAM_WRITERS):
            parameter.mul_((3 * embedding_size).clamp(max=1))
        elif name.endswith("base_kernel"):
            # This is the weight of the previous row, in the convolution of a sublayer's input.
            # With it, the first slot sees the bonus token from the first training step.
            parameter[0, 1] = 0.5


def _start_head(drafter: Drafter, entries: Sequence[Entry]) -> None:
    """Start the head so that it chooses as the marginals would."""
    if isinstance(drafter.head, LiLiCorrHead):
        candidates = torch.cat([entry.teacher()[0][:, :_USUAL_RANKS] for entry in entries])
        tokens = candidates[:: len(candidates) // _MOST_POSITIONS + 1].flatten()
        tokens = tokens.to(drafter.tap_scale.device, torch.long)
        start_as_marginals(drafter.head, drafter.embedder.candidates(tokens))
    # A low-rank head starts with one factor at zero, so it has no effect but gets a gradient.
    for name, parameter in drafter.head.named_parameters():
        if name.startswith(("predecessor_codebook", "markov_w1")):
            parameter.normal_()
        elif name.startswith(("successor_codebook", "markov_w2")):
            parameter.zero_()
