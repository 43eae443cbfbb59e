"""The servers that are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sglang_lilicorr import envs
from sglang_lilicorr.checkpoint.config import DrafterConfig

PLAIN, STOCK, OURS = "plain", "stock DFLASH", "LILICORR"


@dataclass(frozen=True)
class System:
    name: str
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    is_ablation: bool = False
    """It is measured at the lowest concurrency only."""


def stock(drafter: Path, name: str = STOCK) -> System:
    return System(name, _speculate("DFLASH", drafter))


def ours(drafter: Path, name: str = OURS) -> System:
    return System(name, _speculate("LILICORR", drafter))


def ablation(drafter: Path, config: DrafterConfig) -> list[System]:
    """Each adds one thing to the one before it, at a fixed width."""
    chain = [*_speculate("LILICORR", drafter), "--speculative-eagle-topk", "1"]
    width = str(2 * config.block_size)
    tree = [*_speculate("LILICORR", drafter), "--speculative-num-draft-tokens", width]

    def step(name: str, args: list[str], head: str = "", lookup: str = "") -> System:
        """A row's name fixes both switches, whatever the user has set. Empty is the default."""
        env = {envs.HEAD.name: head, envs.LOOKUP.name: lookup}
        return System(name, args, env, is_ablation=True)

    return [
        step("DFlash argmax", chain, head="0"),
        step("chain", chain),
        step("tree on marginals", tree, head="0", lookup="0"),
        step("tree on the lattice", tree, lookup="0"),
        step("plus lookup", tree),
    ]


def _speculate(algorithm: str, drafter: Path) -> list[str]:
    return ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(drafter)]
