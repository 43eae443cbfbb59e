"""Has the target write the answers on which a drafter is measured."""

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
"""These are the prompts that are used when the user gives none."""


class Text(NamedTuple):
    """Holds a prompt and the target's answer, with the target's hidden states along both."""

    tokens: Tensor
    start: int
    """The position of the first token that the target wrote."""
    hidden_states: dict[int, Tensor]
    """[T, H]: the output of each recorded layer, by the layer's index."""

    @property
    def num_anchors(self) -> int:
        """A block can be scored after each token of the answer except the last."""
        return len(self.tokens) - 1 - self.start


def generate_texts(
    target: Target, prompts: Sequence[Conversation], aux_layers: Sequence[int], max_new_tokens: int
) -> list[Text]:
    """Answer the prompts greedily, and record the outputs of `aux_layers`.

    The neighbours of those layers are recorded too, in case the drafter's list is off by one.
    """
    with_neighbours = {layer + shift for layer in aux_layers for shift in (-1, 0, 1)}
    layers = sorted(with_neighbours.intersection(range(len(target.layers))))
    encoded = [target.encode(prompt) for prompt in prompts]
    longest = max(map(len, encoded))
    if longest + 2 > target.max_length:  # An answer needs an anchor and one token after it.
        raise LiLiCorrError(
            f"A prompt has {longest} tokens, but the target takes {target.max_length}. Shorten it."
        )
    texts = []
    for answer in generate(target, encoded, layers, max_new_tokens):
        if len(answer.tokens) > answer.start + 1:
            aux_hidden = answer.aux_hidden.to(target.device, torch.float32)
            by_layer = dict(zip(layers, aux_hidden.chunk(len(layers), dim=-1), strict=True))
            texts.append(Text(answer.tokens.to(target.device), answer.start, by_layer))
    if not texts:
        raise LiLiCorrError("The target ended each answer at once. Give it other --prompts.")
    return texts
