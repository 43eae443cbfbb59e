"""Has the target read answers that others wrote, and records what it would have written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from sglang_lilicorr.hf_target.generate import TEACHER_TOP_K, Answer, likeliest
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.prefill import groups_by_length, padded


def teacher_force(
    target: Target, texts: Sequence[list[int]], starts: Sequence[int], layer_ids: Sequence[int]
) -> Iterator[Answer]:
    """Read each text, whose answer begins at its `start`, in one pass. The shortest comes first."""
    for rows in groups_by_length(target, texts):
        tokens = padded(target, [texts[row][:-1] for row in rows])
        # The logits at a position are for the token after it.
        first = min(starts[row] for row in rows)
        logits, hidden, _ = target.forward(
            tokens, layer_ids, logits_to_keep=tokens.shape[1] - first + 1
        )
        for place, row in enumerate(rows):
            start = starts[row]
            length = len(texts[row])
            log_probs, ids = likeliest(logits[place, start - first : length - first], TEACHER_TOP_K)
            yield Answer(
                tokens=torch.tensor(texts[row]),
                start=start,
                aux_hidden=F.pad(hidden[place, : length - 1], (0, 0, 0, 1)).cpu().bfloat16(),
                top_ids=F.pad(ids, (0, 0, start, 0)).int(),
                top_log_probs=F.pad(log_probs, (0, 0, start, 0)).half(),
                is_given=True,
            )
