"""Reads the user's prompts by category, and chooses those to measure and to warm up on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from sglang_lilicorr.data import Conversation, ReadOptions, chat, read_categorised
from sglang_lilicorr.data.given_answers import split_answer
from sglang_lilicorr.data.messages import fold
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ALL = "all"
"""The name of the only group if the user asks for no category."""
_MAX_WARM_UPS = 32
_FALLBACK_WARM_UPS = (
    "Explain how rain forms.",
    "Write a function that sorts a list.",
    "What is 12 times 17?",
)
_MT_BENCH = (
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
)


def read_groups(
    source: str, reading: ReadOptions | None, categories: list[str]
) -> dict[str, list[Conversation]]:
    """The prompts of each of the `categories`, or all prompts as one group."""
    prompts = list(read_categorised(source, reading))
    if not categories:
        return {ALL: [conversation for _, conversation in prompts]}
    groups = {}
    for name in categories:
        wanted = {fold(name)}
        if wanted & {"mt_bench", "mt-bench"}:
            wanted |= set(_MT_BENCH)
        groups[name] = [conversation for category, conversation in prompts if category in wanted]
        if not groups[name]:
            known = ", ".join(sorted({category for category, _ in prompts if category}))
            fix = f"Use one of {known}" if known else "It has none; leave out --category"
            raise LiLiCorrError(f"{source} has no prompt of the category {name!r}. {fix}.")
    return groups


def sample(
    tokenizer: PreTrainedTokenizerBase, prompts: list[Conversation], count: int
) -> list[list[int]]:
    """The tokens of `count` evenly spaced prompts.

    No prompt is used twice, since its second use would be served from the prefix cache.
    """
    if count > len(prompts):
        raise LiLiCorrError(
            f"This run needs {count} different prompts, but has {len(prompts)}. Add some, or "
            "lower --samples or --concurrency; a concurrency above 1 needs twice its number."
        )
    return [chat.encode(tokenizer, prompts[i * len(prompts) // count]) for i in range(count)]


def warm_ups(
    tokenizer: PreTrainedTokenizerBase, prompts: list[Conversation], used: list[list[int]]
) -> list[list[int]]:
    """The tokens of the prompts to warm up on: the user's that are not `used`, or else ours."""
    candidates = [chat.encode(tokenizer, prompt) for prompt in prompts[: len(used) + _MAX_WARM_UPS]]
    if spare := [tokens for tokens in candidates if tokens not in used]:
        return spare[:_MAX_WARM_UPS]
    return [
        chat.encode(tokenizer, [{"role": "user", "content": text}]) for text in _FALLBACK_WARM_UPS
    ]


def trained_on(
    drafter: Path,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[Conversation],
    used: list[list[int]],
) -> int:
    """How many of the `used` prompts the drafter was trained on, if its folder still says so."""
    spool = RunFolder(drafter).spool
    if not spool.is_file():
        return 0
    as_lines = {json.dumps(prompt) for prompt in prompts}
    with spool.open(encoding="utf-8") as lines:
        in_both = as_lines.intersection(
            json.dumps(split_answer(json.loads(line))[0]) for line in lines
        )
    return sum(chat.encode(tokenizer, json.loads(line)) in used for line in in_both)
