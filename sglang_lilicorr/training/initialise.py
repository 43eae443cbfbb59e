"""Starting weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sglang_lilicorr.hf_target.shared_weights import SharedWeights
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.shards import Entry

LOGIT_SPREAD = 1.3
STREAM_WRITERS = ("o_proj.weight", "down_proj.weight")


@torch.no_grad()
def initialise(
    drafter: Drafter, target: SharedWeights, entries: Sequence[Entry], fresh: bool
) -> None:
    """Scale the aux hidden states. A drafter that is not `fresh` keeps its function."""
    squares, count = torch.zeros(()), 0
    for entry in entries:
        answer = entry.read()
        rows = answer.aux_hidden[answer.start - 1 : -1].float()
        squares, count = squares + rows.square().sum(0), count + len(rows)
    sizes = (squares / count).sqrt().clamp(min=1e-6).to(drafter.tap_scale)
    fc = drafter.backbone.fc.weight
    if not fresh:
        # The optimiser's steps have a fixed size, so give the weights the size that it expects.
        sizes = sizes / ((fc * sizes).std() * fc.shape[1] ** 0.5)
        fc *= sizes
    drafter.tap_scale.copy_(1 / sizes)
    if not fresh:
        return
    # Under the target's own final gain, untrained states give logits far too sure of themselves.
    words = target.lm_head[:: drafter.config.vocab_size // 8192 + 1]
    drafter.backbone.norm.weight.fill_(LOGIT_SPREAD / words.float().var(0).sum().sqrt())
    # The stream starts as the target's embeddings, which the layers must not drown.
    size = target.embedding(entries[0].read().tokens.to(fc.device)).std()
    for name, parameter in drafter.backbone.named_parameters():
        if name.endswith(STREAM_WRITERS):
            parameter.mul_((3 * size).clamp(max=1))
        elif name.endswith("base_kernel"):
            parameter[0, 1] = 0.5  # The first slot sees the bonus token from the first step.
    for name, parameter in drafter.head.named_parameters():  # These heads begin with no effect.
        if name.startswith(("predecessor_codebook", "markov_w1")):
            parameter.normal_()
        elif name.startswith(("successor_codebook", "markov_w2")):
            parameter.zero_()
