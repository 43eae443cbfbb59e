"""The ways of decoding that a benchmark compares, and the server flags that select them."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sglang_lilicorr import envs
from sglang_lilicorr.checkpoint.config import DrafterConfig

PLAIN = "plain"
STOCK = "stock DFLASH"
OURS = "LILICORR"
STOCK_DIFFUSION = "stock LowConfidence"


@dataclass(frozen=True)
class System:
    """One way of decoding, which gets one row in each table."""

    name: str
    args: Sequence[str] = ()
    """Its server's flags, beyond those that all servers get."""
    env: Mapping[str, str] = field(default_factory=dict)
    is_ablation: bool = False
    """An ablation is measured only at the lowest concurrency."""
    rule: str | None = None
    """For a diffusion model, the unmasking rule of ours that each request asks for."""


def stock(drafter: Path, name: str = STOCK) -> System:
    return System(name, _speculative_args("DFLASH", drafter))


def ours(drafter: Path, name: str = OURS) -> System:
    return System(name, _speculative_args("LILICORR", drafter))


def speculative(drafter: Path, with_stock: bool) -> list[System]:
    """The systems for an autoregressive model, with the baselines first."""
    baselines = [System(PLAIN), stock(drafter)] if with_stock else [System(PLAIN)]
    return [*baselines, ours(drafter)]


def ablation(drafter: Path, config: DrafterConfig) -> list[System]:
    """LILICORR built up part by part, at a fixed width, to show what each part adds."""
    common = _speculative_args("LILICORR", drafter)
    chain = [*common, "--speculative-eagle-topk", "1"]
    tree = [*common, "--speculative-num-draft-tokens", str(2 * config.block_size)]

    def system(name: str, args: list[str], head: str = "", lookup: str = "") -> System:
        # Both variables override the user's, or the name would be wrong. Empty means the default.
        env = {envs.HEAD.name: head, envs.LOOKUP.name: lookup}
        return System(name, args, env, is_ablation=True)

    return [
        system("DFlash argmax", chain, head="0"),
        system("chain", chain),
        system("tree on marginals", tree, head="0", lookup="0"),
        system("tree on the lattice", tree, lookup="0"),
        system("plus lookup", tree),
    ]


@contextmanager
def unmasking(rules: Sequence[str], with_stock: bool) -> Iterator[list[System]]:
    """The systems for a diffusion model: each rule without lookahead, and then each with it.

    A request can choose its rule, so all rules share two servers. Lookahead is turned off through
    a configuration file, which exists until the block ends.
    """
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "rule.yaml")
        config.write_text("lookahead: 0")
        with_lookahead = ["--dllm-algorithm", rules[0]]
        without_lookahead = [*with_lookahead, "--dllm-algorithm-config", str(config)]
        systems = []
        if with_stock:
            systems.append(System(STOCK_DIFFUSION, ["--dllm-algorithm", "LowConfidence"]))
        systems += [System(rule, without_lookahead, rule=rule) for rule in rules]
        systems += [System(f"{rule}, lookahead", with_lookahead, rule=rule) for rule in rules]
        yield systems


def _speculative_args(algorithm: str, drafter: Path) -> list[str]:
    return ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(drafter)]
