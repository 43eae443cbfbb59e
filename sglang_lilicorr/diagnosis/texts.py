"""The answers that a drafter is measured on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.data import Conversation
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import generate
from sglang_lilicorr.hf_target.model import Target

QUESTIONS = (
    "A baker makes 12 trays of 8 rolls and sells 70. How many are left? Show your steps.",
    "Write a Python function that checks whether a word is a palindrome, and explain it.",
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "A train covers 180 km in 2 hours. How far does it go in 5 hours? Show your steps.",
    "Write a short, polite email that asks a colleague to move our meeting to Friday.",
    "Give me five tips for learning a new language, each with a reason.",
    "Ana saves $15 a week for 6 weeks, then spends a third. How much does she still have?",
    "Summarise the plot of a famous fairy tale in one paragraph.",
)


class Text(NamedTuple):
    tokens: Tensor
    start: int
    """The first token that the target wrote."""
    streams: dict[int, Tensor]
    """[T, H] by layer."""


def write_texts(
    target: Target, prompts: Sequence[Conversation], aux_layers: Sequence[int], max_new_tokens: int
) -> list[Text]:
    """With the stream after `aux_layers` and after their neighbours."""
    near = {layer + step for layer in aux_layers for step in (-1, 0, 1)}
    layers = sorted(near.intersection(range(len(target.layers))))
    encoded = list(map(target.encode, prompts))
    if (longest := max(map(len, encoded))) + 2 > target.max_length:
        raise LiLiCorrError(
            f"A prompt has {longest} tokens, but the target takes {target.max_length}. Shorten it."
        )
    texts = []
    for answer in generate(target, encoded, layers, max_new_tokens):
        if len(answer.tokens) > answer.start + 1:
            streams = answer.aux_hidden.to(target.device, torch.float32).chunk(len(layers), dim=-1)
            by_layer = dict(zip(layers, streams, strict=True))
            texts.append(Text(answer.tokens.to(target.device), answer.start, by_layer))
    if not texts:
        raise LiLiCorrError("The target ended each answer at once. Give it other --prompts.")
    return texts
