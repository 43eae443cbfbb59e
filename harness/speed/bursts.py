"""Whole requests through a simulated scheduler: prefills, decode steps and draining batches.

`simulator` judges each step by itself. This judges what users get: the time until their
requests end. The costs are fitted to traces of real servers by `benchmarks.load_trace`.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

from harness.speed.simulator import Device, drafter
from sglang_lilicorr.width.costs import Load
from sglang_lilicorr.width.policy import LUCK_SPREAD

PROMPT_TOKENS, ANSWER_TOKENS = 85, 64


class Machine(NamedTuple):
    """Its fields are milliseconds."""

    step: float
    request: float
    token: float
    draft: float
    drafted_request: float
    prefill: float
    prompt_token: float

    def __call__(self, load: Load, width: int) -> float:
        """The seconds of a decode step."""
        verify = self.step + load.requests * (self.request + width * self.token)
        return (verify + (width > 1) * (self.draft + load.requests * self.drafted_request)) / 1000


TORCH_OPERATORS = Machine(60.2, 1.46, 1.33, 0.0, 3.28, 74.1, 1.07)
OUR_KERNELS = Machine(21.7, 0.35, 0.71, 3.18, 1.93, 43.2, 0.88)
"""SmolLM2-135M on two cores of an Ice Lake Xeon, with each kind of CPU platform."""
CHAT = drafter(0.56, 0.95)
"""The bundled drafter's acceptance in those traces."""


@dataclass
class _Request:
    luck: float
    tokens: int = 1


def burst(
    machine: Machine, device: Device | None, chance: Callable[[int], float], clients: int, seed: int
) -> float:
    """Seconds for two answers for each client. Without a `device`, it is plain decoding."""
    rng = random.Random(seed)
    unsent = [_Request(rng.lognormvariate(0, LUCK_SPREAD)) for _ in range(2 * clients)]
    running, seconds = [], 0.0
    while unsent or running:
        if arrivals := unsent[: clients - len(running)]:
            del unsent[: len(arrivals)]
            running += arrivals
            prompts = len(arrivals) * PROMPT_TOKENS * machine.prompt_token
            seconds += (machine.prefill + prompts) / 1000
        cached = sum(PROMPT_TOKENS + request.tokens for request in running)
        ending = sum(request.tokens + 1 >= ANSWER_TOKENS for request in running)
        load = Load(len(running), cached, ending=ending)
        width = device.policy.choose(load) if device else 1
        seconds += machine(load, width)
        # Under overlap scheduling, a request that has ended takes part in one more step.
        ended = [request for request in running if request.tokens >= ANSWER_TOKENS]
        nodes = []
        for request in running:
            draw = rng.random() / request.luck
            path = [node for node in range(1, width) if draw < chance(node)]
            request.tokens += 1 + len(path)
            nodes += path
        if device:
            device.report(load, width, nodes)
        running = [request for request in running if not any(request is x for x in ended)]
    return seconds


def speed_over_plain(
    machine: Machine, chance: Callable[[int], float], clients: int, luck_spread: float
) -> float:
    """The mean of six cold servers, whose policy assumes this `luck_spread`."""
    ratios = []
    for seed in range(6):
        device = Device(machine, luck_spread=luck_spread)
        device.random.seed(seed)
        plain, ours = (burst(machine, one, chance, clients, seed) for one in (None, device))
        ratios.append(plain / ours)
    return mean(ratios)
