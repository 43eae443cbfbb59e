"""The prompts of a run, by category."""

import json
from pathlib import Path
from typing import Any

from sglang_lilicorr.data import Conversation, ReadOptions, chat, read_categorised
from sglang_lilicorr.data.messages import fold
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.folder import RunFolder

ALL = "all"
_WARM_UPS = 32
_OTHERS = ("Explain how rain forms.", "Write a function that sorts a list.", "What is 12 times 17?")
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


def sample(tokenizer: Any, prompts: list[Conversation], count: int) -> list[list[int]]:
    """`count` evenly spaced prompts. A repeated one would come from the prefix cache."""
    if count > len(prompts):
        raise LiLiCorrError(
            f"This run needs {count} different prompts, but has {len(prompts)}. Add some, or "
            "lower --samples or --concurrency; a concurrency above 1 needs twice its number."
        )
    return [chat.encode(tokenizer, prompts[i * len(prompts) // count]) for i in range(count)]


def warm_ups(tokenizer: Any, prompts: list[Conversation], used: list[list[int]]) -> list[list[int]]:
    """Prompts that are not measured: the user's own, if there are more."""
    spare = (chat.encode(tokenizer, one) for one in prompts[: len(used) + _WARM_UPS])
    others = [chat.encode(tokenizer, [{"role": "user", "content": text}]) for text in _OTHERS]
    return [ids for ids in spare if ids not in used][:_WARM_UPS] or others


def trained_on(
    drafter: Path, tokenizer: Any, prompts: list[Conversation], used: list[list[int]]
) -> int:
    """How many of the `used` prompts are in the training run that the drafter's folder holds."""
    if not (spool := RunFolder(drafter).spool).is_file():
        return 0
    with spool.open(encoding="utf-8") as lines:
        known = {*map(json.dumps, prompts)}.intersection(map(str.rstrip, lines))
    return sum(chat.encode(tokenizer, json.loads(line)) in used for line in known)
