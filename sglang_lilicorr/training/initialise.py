"""Starting weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sglang_lilicorr.target.model import Target
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.shards import Entry

LOGIT_SPREAD = 1.3
STREAM_WRITERS = ("o_proj.weight", "down_proj.weight")


@torch.no_grad()
def initialise(drafter: Drafter, target: Target, entries: Sequence[Entry], fresh: bool) -> None:
    """Scale the aux hidden states. A drafter that is not `fresh` keeps its function."""
    aux_hidden = torch.cat(
        [entry.field("aux_hidden")[entry.start - 1 : -1] for entry in entries]
    ).float()
    sizes = aux_hidden.square().mean(0).sqrt().clamp(min=1e-6).to(drafter.tap_scale)
    fc = drafter.backbone.fc.weight
    if not fresh:
        # The optimiser's steps have a fixed size, so give the weights the size that it expects.
        sizes = sizes / ((fc * sizes).std() * fc.shape[1] ** 0.5)
        fc *= sizes
    drafter.tap_scale.copy_(1 / sizes)
    if not fresh:
        return
    # Under the target's own final gain, untrained states give logits far too sure of themselves.
    words = target.model.get_output_embeddings().weight[:: drafter.config.vocab_size // 8192 + 1]
    drafter.backbone.norm.weight.fill_(LOGIT_SPREAD / words.float().var(0).sum().sqrt())
    # The stream starts as the target's embeddings, which the layers must not drown.
    size = target.model.get_input_embeddings()(entries[0].field("tokens").to(fc.device)).std()
    for name, parameter in drafter.backbone.named_parameters():
        if name.endswith(STREAM_WRITERS):
            parameter.mul_((3 * size).clamp(max=1))
        elif name.endswith("base_kernel"):
            parameter[0, 1] = 0.5  # The first slot sees the bonus token from the first step.
