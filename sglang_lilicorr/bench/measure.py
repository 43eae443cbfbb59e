"""A run: every system on every workload. Servers that are up together take turns."""

import math
import os
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from sglang_lilicorr import envs
from sglang_lilicorr.bench import figures, machine
from sglang_lilicorr.bench.load import Turn, before_repeating, client_of, take_turn
from sglang_lilicorr.bench.systems import OURS, PLAIN, STOCK, System
from sglang_lilicorr.local_server import launched_server

_WARM_UP_TOKENS, _LEAST_WARM_UP = 48, 3
"""The longest answer of a warm-up, and its fewest requests."""
_LEAST_PROMPTS, _WIDEST_INTERVAL = 8, 1.25


@dataclass(frozen=True)
class Workload:
    group: str
    concurrency: int
    temperature: float
    prompts: list[list[int]] = field(repr=False)
    max_new_tokens: int
    cut: bool
    """Measure again, with each answer cut where it starts to repeat."""
    request_rate: float | None = None
    """If set, all prompts arrive in one turn, at random, so many a second."""

    def __str__(self) -> str:
        rate = self.request_rate
        load = f"{rate:g} requests a second" if rate else f"concurrency {self.concurrency}"
        return f"{self.group}, {load}, temperature {self.temperature:g}"

    def batches(self) -> list[list[list[int]]]:
        size = turn_size(self.concurrency)
        return [self.prompts[i : i + size] for i in range(0, len(self.prompts), size)]

    def arrivals(self, repeat: int) -> list[float] | None:
        """The same for every server."""
        rate, rng = self.request_rate, random.Random(repeat)
        return [0, *accumulate(rng.expovariate(rate) for _ in self.prompts[1:])] if rate else None


def turn_size(concurrency: int) -> int:
    """A turn has two prompts for each client, so that its last, draining batch counts for less."""
    return 1 if concurrency == 1 else 2 * concurrency


@dataclass
class _Measured:
    whole: list[list[Turn]]
    cut: list[list[Turn]]
    widths: Counter[str] = field(default_factory=Counter)


@dataclass
class Run:
    common_args: Sequence[str]
    workloads: Sequence[Workload]
    say: Callable[[str], None]
    warm_up_prompts: Sequence[list[int]]
    repeats: int = 3
    warnings: list[str] = field(default_factory=list)
    servers: dict[str, dict[str, Any]] = field(default_factory=dict)
    _dtype: str | None = None
    _measured: dict[int, dict[str, _Measured]] = field(default_factory=dict)

    def measure(self, systems: Sequence[System]) -> None:
        self.say(f"Starting {', '.join(system.name for system in systems)}")
        with ExitStack() as stack:
            up = {}
            for system in systems:  # One by one, since ours times its steps as it starts.
                launch = [*self.common_args, *system.args], os.environ | dict(system.env)
                up[system.name] = stack.enter_context(launched_server(*launch))
                up[system.name].wait()
                self._describe(system, state_of(up[system.name].url))
            for index, workload in enumerate(self.workloads):
                urls = {s.name: up[s.name].url for s in systems if self._takes(s, workload)}
                self._warm_up(index, urls)
                self._measured.setdefault(index, {}).update(self._compare(workload, urls))
            for name, server in up.items():
                facts = self.servers[name]
                facts["peak_memory_bytes"] = machine.peak_memory(server.pid, facts["device"])
                facts["lilicorr"] = state_of(server.url).get("lilicorr")

    def results(self) -> list[tuple[Workload, list[dict[str, Any]]]]:
        return [
            (self.workloads[index], [_result(self.workloads[index], name, all_) for name in all_])
            for index, all_ in self._measured.items()
        ]

    def doubts(self) -> list[str]:
        """Why the figures may mislead."""
        small = []
        for workload, results in self.results():
            ratios = [one["over"].get(PLAIN) for one in results if one["system"] == OURS]
            spans = [one["high"] / one["low"] if one["low"] else math.inf for one in ratios if one]
            if max(spans, default=1) > _WIDEST_INTERVAL or len(workload.prompts) < _LEAST_PROMPTS:
                small.append(f"Too small a sample for {workload}. Raise --samples or --repeats.")
        return [*self.warnings, *small]

    def _describe(self, system: System, state: dict[str, Any]) -> None:
        self.servers[system.name] = {
            "args": [*self.common_args, *system.args],
            "env": envs.settings_to_report() | dict(system.env),
            "device": state["device"],
            "dtype": state["dtype"],
        }
        # SGLang reports the flag, which may be "auto". All servers resolve it as ours does.
        self._dtype = state.get("lilicorr", {}).get("dtype", self._dtype)
        for facts in self.servers.values():
            facts["dtype"] = self._dtype or facts["dtype"]

    def _warm_up(self, index: int, urls: dict[str, str]) -> None:
        """Once for each load and temperature. The batch drains through every smaller size."""
        loads = [(one.concurrency, one.temperature) for one in self.workloads]
        if loads.index(loads[index]) == index:
            count, known = max(_LEAST_WARM_UP, loads[index][0]), self.warm_up_prompts
            longest = min(_WARM_UP_TOKENS, self.workloads[index].max_new_tokens)
            prompts = [known[i % len(known)] for i in range(count)]
            limits = [max(2, longest - i * longest // count) for i in range(count)]
            for url in urls.values():
                take_turn(url, prompts, limits, *loads[index])

    def _takes(self, system: System, workload: Workload) -> bool:
        least = min(one.concurrency for one in self.workloads)
        is_lightest = workload.concurrency == least and not workload.request_rate
        return is_lightest or not system.is_ablation

    def _compare(self, workload: Workload, urls: dict[str, str]) -> dict[str, _Measured]:
        """Short turns in changing order, so that a machine whose speed drifts treats all alike."""
        measured, order = {name: _Measured([], []) for name in urls}, list(urls)
        for repeat in range(self.repeats):
            settings = workload.concurrency, workload.temperature, workload.arrivals(repeat)
            for one in measured.values():
                one.whole.append([])
                one.cut.append([])
            for prompts in workload.batches():
                for name in order:
                    url, own = urls[name], measured[name]
                    before, limits = _steps(url), [workload.max_new_tokens] * len(prompts)
                    own.whole[-1].append(turn := take_turn(url, prompts, limits, *settings))
                    own.widths += _steps(url) - before
                    limits = [before_repeating(answer) for answer in turn.answers]
                    if workload.cut and limits != list(map(len, turn.answers)):
                        turn = take_turn(url, prompts, limits, *settings)
                    own.cut[-1].append(turn)
                order.reverse()
        for name, one in measured.items():
            speed = figures.totals(one.whole)["tokens_a_second"]
            self.say(f"{workload}, {name}: {speed:.1f} tokens/s")
        return measured


def _result(workload: Workload, name: str, measured: dict[str, _Measured]) -> dict[str, Any]:
    def answers(system: str) -> list[list[int]]:
        return [answer for turn in measured[system].whole[0] for answer in turn.answers]

    own, unlike = measured[name], None
    if PLAIN in measured and workload.temperature == 0:
        unlike = sum(map(list.__ne__, answers(name), answers(PLAIN)))
    rivals = [one for one in (PLAIN, STOCK) if one in measured and name not in (one, PLAIN)]
    cut = {one: figures.ratio(own.cut, measured[one].cut) for one in rivals}
    return {
        "system": name,
        "group": workload.group,
        "concurrency": workload.concurrency,
        "request_rate": workload.request_rate,
        "temperature": workload.temperature,
        "prompts": len(workload.prompts),
        "whole": figures.totals(own.whole),
        "cut": figures.totals(own.cut) if workload.cut else None,
        "over": {one: figures.ratio(own.whole, measured[one].whole) for one in rivals},
        "cut_over": cut if workload.cut else {},
        "latency": figures.latencies(own.whole),
        "steps_by_width": dict(sorted(own.widths.items(), key=lambda item: int(item[0]))),
        "answers_unlike_plain": unlike,
    }


def state_of(url: str) -> dict[str, Any]:
    return client_of(url).scheduler_state()


def _steps(url: str) -> Counter[str]:
    return Counter(state_of(url).get("lilicorr", {}).get("steps"))
