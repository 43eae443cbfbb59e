"""Decides whether a trained drafter is worth serving, and says why not."""

from __future__ import annotations

from typing import NamedTuple

from sglang_lilicorr.training.comparison import TREE_WIDTH, Comparison
from sglang_lilicorr.training.state import History

BREAK_EVEN = 1.5
"""A step with a draft costs about this many plain steps (docs/benchmarks.md)."""
_LEAST_HELD_OUT_TOKENS = 200
"""With fewer, one answer that repeats a word can make an untrained drafter look good."""


class Outcome(NamedTuple):
    """Holds what a run of `lilicorr train` has achieved."""

    history: History
    comparison: Comparison
    objection: str | None
    """Why the drafter is not worth serving, or None if it is."""


def why_worse(history: History, comparison: Comparison, is_head_only: bool) -> str | None:
    """Say how the result is worse than what the run started from, if it is."""
    first_step, before = history.acceptance[0]
    _, after = history.acceptance[-1]
    if first_step == 0 and after < before:
        return f"its chain yields less than --init's ({after:.3f} against {before:.3f})"
    for shape, head, marginals in (
        ("chain", comparison.head_chain, comparison.marginals_chain),
        ("tree", comparison.head_tree, comparison.marginals_tree),
    ):
        if is_head_only and head < marginals:
            return f"its {shape} yields less than with no head ({head:.3f} against {marginals:.3f})"
    return None


def why_too_weak(comparison: Comparison, held_out_tokens: int) -> str | None:
    if held_out_tokens < _LEAST_HELD_OUT_TOKENS:
        return f"{held_out_tokens} held-out tokens are too few to show that it gains anything"
    if comparison.head_tree >= BREAK_EVEN:
        return None
    return (
        f"a tree of {TREE_WIDTH} yields {comparison.head_tree:.2f} tokens per verify, and it takes "
        f"about {BREAK_EVEN} to pay for drafting"
    )
