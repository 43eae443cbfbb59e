"""Helps to find a row's best logits by first choosing among spans of consecutive tokens.

A CPU finds the maximum of a span far sooner than it finds its index or sorts the row. The K best
logits lie in the K spans with the highest peaks, or in the tail after the last whole span, so only
those tokens need a closer look. The caller chooses the spans, and with that how ties are broken.
"""

import torch
from torch import Tensor


def span_peaks(logits: Tensor, span_size: int) -> Tensor:
    """Return [rows, spans], the maximum of each whole span. The tail is left out."""
    count = logits.shape[1] // span_size
    return logits[:, : count * span_size].unflatten(1, (count, span_size)).amax(2)


def tokens_to_search(spans: Tensor, span_size: int, vocab_size: int) -> Tensor:
    """Return the token ids of the chosen `spans` [rows, K], in their order, and then the tail's."""
    offsets = torch.arange(span_size, device=spans.device)
    in_spans = (spans.unsqueeze(2) * span_size + offsets).flatten(1)
    tail = torch.arange(vocab_size // span_size * span_size, vocab_size, device=spans.device)
    return torch.cat([in_spans, tail.expand(len(spans), -1)], dim=1)
