"""The entries of results.json. docs/bench.md explains the measures."""

from typing import NotRequired, TypedDict

from sglang_lilicorr.bench.stats import Ratio, Totals


class ServerFacts(TypedDict):
    """How one server of a speculative benchmark was launched, and its state at the end."""

    args: list[str]
    env: dict[str, str]
    device: str
    dtype: str
    peak_memory_bytes: NotRequired[int]
    lilicorr: NotRequired[object]
    """The plugin's part of /server_info."""


class SpeculativeResult(TypedDict):
    """One system's results on one workload, for an autoregressive model."""

    system: str
    group: str
    concurrency: int
    request_rate: float | None
    temperature: float
    prompts: int
    whole: Totals
    cut: Totals | None
    """The same with each answer ended where it starts to loop, if that was measured."""
    over: dict[str, Ratio]
    """The speed-up over each baseline, by the baseline's name."""
    cut_over: dict[str, Ratio]
    latency: dict[str, float]
    steps_by_width: dict[str, int]
    answers_unlike_plain: int | None
    """How many answers differ from plain decoding's. It is None for sampled answers."""


class DiffusionResult(TypedDict):
    """One system's results on one workload, for a diffusion model."""

    system: str
    workload: str
    agreement: float | None
    """The share of tokens equal to those of unmasking one token a step. None if sampled."""
    tokens_a_second: float
    tokens_a_forward: float
    over: dict[str, Ratio]
    """The speed-up over each baseline, by the baseline's name."""
    latency: dict[str, float]
