"""A run: every system on every workload. Servers that are up together take turns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from sglang_lilicorr.cli.bench import machine
from sglang_lilicorr.cli.bench.load import Turn, before_repeating, call, take_turn
from sglang_lilicorr.cli.bench.systems import PLAIN, System
from sglang_lilicorr.cli.server import Launched, launched_server
from sglang_lilicorr.speculative.envs import PREFIX

_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    group: str
    concurrency: int
    temperature: float
    prompts: list[list[int]] = field(repr=False)
    max_new_tokens: int
    cut: bool
    """Measure again, with each answer cut where it starts to repeat."""

    def __str__(self) -> str:
        return f"{self.group}, concurrency {self.concurrency}, temperature {self.temperature:g}"

    def batches(self) -> Iterator[list[list[int]]]:
        size = turn_size(self.concurrency)
        return (self.prompts[i : i + size] for i in range(0, len(self.prompts), size))


def turn_size(concurrency: int) -> int:
    """Twice the concurrency, so that the batch is full for most of a turn."""
    return 1 if concurrency == 1 else 2 * concurrency


@dataclass
class Run:
    common_args: Sequence[str]
    workloads: Sequence[Workload]
    say: Callable[[str], None]
    results: list[dict[str, Any]] = field(default_factory=list)
    servers: dict[str, dict[str, Any]] = field(default_factory=dict)
    _plain_answers: dict[int, list[list[int]]] = field(default_factory=dict)

    def measure(self, systems: Sequence[System]) -> None:
        self.say(f"Starting {', '.join(system.name for system in systems)}")
        inherited = {key: value for key, value in os.environ.items() if PREFIX not in key}
        with ExitStack() as stack:
            up = {
                system.name: stack.enter_context(
                    launched_server([*self.common_args, *system.args], inherited | dict(system.env))
                )
                for system in systems
            }
            for server in up.values():
                server.wait()
            for system in systems:
                self._warm_up(system, up[system.name])
            for index, workload in enumerate(self.workloads):
                urls = {s.name: up[s.name].url for s in systems if self._takes(s, workload)}
                self._compare(index, workload, urls)
            for name, server in up.items():
                facts = self.servers[name]
                facts["peak_memory_bytes"] = machine.peak_memory(server.pid, facts["device"])
                facts["lilicorr"] = _state(server.url).get("lilicorr")

    def _warm_up(self, system: System, server: Launched) -> None:
        state = _state(server.url)
        self.servers[system.name] = {
            "args": [*self.common_args, *system.args],
            "env": dict(system.env),
            "device": state["device"],
            "dtype": state["dtype"],
        }
        for temperature in {workload.temperature for workload in self.workloads}:
            take_turn(server.url, self.workloads[0].prompts[:1], [_WARM_UP_TOKENS], 1, temperature)

    def _takes(self, system: System, workload: Workload) -> bool:
        if system.is_ablation and workload.concurrency > min(w.concurrency for w in self.workloads):
            return False
        if workload.temperature == 0:
            return not system.needs_sampling
        # Without its CUDA kernel stock verifies greedily, which is not the same work.
        return not (system.is_stock and self.servers[system.name]["device"] != "cuda")

    def _compare(self, index: int, workload: Workload, urls: dict[str, str]) -> None:
        """Short turns, so that a machine whose speed drifts treats all servers alike."""
        whole: dict[str, list[Turn]] = {name: [] for name in urls}
        cut: dict[str, list[Turn]] = {name: [] for name in urls}
        settings = workload.concurrency, workload.temperature
        for prompts in workload.batches():
            for name, url in urls.items():
                turn = take_turn(url, prompts, [workload.max_new_tokens] * len(prompts), *settings)
                whole[name].append(turn)
                limits = [before_repeating(answer) for answer in turn.answers]
                if workload.cut and limits != list(map(len, turn.answers)):
                    turn = take_turn(url, prompts, limits, *settings)
                cut[name].append(turn)

        if PLAIN in whole and workload.temperature == 0:
            self._plain_answers[index] = [one for turn in whole[PLAIN] for one in turn.answers]
        for name, turns in whole.items():
            answers = [answer for turn in turns for answer in turn.answers]
            plain = self._plain_answers.get(index)
            result: dict[str, Any] = {
                "system": name,
                "group": workload.group,
                "concurrency": workload.concurrency,
                "temperature": workload.temperature,
                "prompts": len(answers),
                "whole": _totals(turns),
                "cut": _totals(cut[name]) if workload.cut else None,
                "answers_unlike_plain": plain and sum(map(list.__ne__, answers, plain)),
            }
            self.results.append(result)
            self.say(
                f"{workload}, {name}: {result['whole']['tokens_a_second']:.1f} tokens a second"
            )


def _state(url: str) -> dict[str, Any]:
    return call(f"{url}/server_info").json()["internal_states"][0]


def _totals(turns: list[Turn]) -> dict[str, float]:
    lengths = [len(answer) for turn in turns for answer in turn.answers]
    seconds, steps = sum(turn.seconds for turn in turns), sum(turn.steps for turn in turns)
    return {
        "tokens": sum(lengths),
        "seconds": seconds,
        "tokens_a_second": sum(lengths) / seconds,
        "tokens_a_step": (sum(lengths) - len(lengths)) / max(steps, 1),
    }
