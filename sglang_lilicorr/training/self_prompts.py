"""Has the target write prompts, by continuing an empty user turn of its chat template."""

from __future__ import annotations

import re

import torch
from transformers import PreTrainedTokenizerBase

from sglang_lilicorr.data import chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import generate
from sglang_lilicorr.hf_target.model import Target

MAX_TOKENS = 64
"""The most tokens of a written prompt, after its first."""
TOP_K = 200
# The first word decides the kind of task, and at temperature 1 a few words take most of the mass.
FIRST_TOP_K = 100
FIRST_TEMPERATURE = 2.5
_MARK = "<<the user's words>>"
"""This stands in for a user's text, to find where the chat template puts it."""


def write_prompts(target: Target, count: int, generator: torch.Generator) -> list[str]:
    """Sample up to `count` prompts. A target with no chat template writes openings of texts."""
    opening = opening_of(target.tokenizer)
    logits, _, _ = target.forward(torch.tensor([opening], device=target.device), ())
    top = logits[0, 0].float().cpu().topk(min(FIRST_TOP_K, logits.shape[-1]))
    probabilities = (top.values / FIRST_TEMPERATURE).softmax(-1)
    draws = torch.multinomial(probabilities, count, replacement=True, generator=generator)
    openings = [[*opening, first] for first in top.indices[draws].tolist()]
    limit = min(MAX_TOKENS, target.max_length // 4)
    prompts = []
    for turn in generate(
        target, openings, (), limit, temperature=1.0, top_k=TOP_K, generator=generator
    ):
        tokens = turn.tokens[len(opening) :].tolist()
        if text := text_of(target.tokenizer, tokens, tokens[-1] in target.stop_tokens):
            prompts.append(text)
    return prompts


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: list[int], is_whole: bool) -> str:
    """Decode a written prompt. One that was cut off loses its unfinished sentence."""
    text = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    return text if is_whole else _whole_sentences(text)


def opening_of(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that stand before a user's first words."""
    if tokenizer.chat_template:
        before = chat.render(tokenizer, [{"role": "user", "content": _MARK}]).partition(_MARK)[0]
        if tokens := tokenizer.encode(before, add_special_tokens=False):
            return list(tokens)
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return [token]
    raise LiLiCorrError(
        "The target has no chat template and no start or end token, so it cannot write prompts "
        "itself. Give some with --prompts."
    )


def _whole_sentences(text: str) -> str:
    match = re.match(r".*[.?!。？！](?=\s|$)", text, flags=re.DOTALL)  # noqa: RUF001
    return match.group() if match else text
