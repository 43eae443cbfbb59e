"""The width policy on simulated devices."""

import random

import pytest

from sglang_lilicorr.drafting.width import Mode, WidthPolicy

TREES = [Mode(1), Mode(4), Mode(8), Mode(16)]
CHAIN = Mode(8, sampled=True)
# How often each node is accepted.
GOOD = {1: 0.6, 2: 0.4, 3: 0.2, 5: 0.3, 7: 0.2, 9: 0.2, 14: 0.2}
USELESS = {}


def gpu(mode, requests):
    return max(8, 0.1 * requests * mode.width) + (mode.width > 1) * (1.5 + 0.3 * requests)


def cpu(mode, requests):
    return 40 + 3 * requests * mode.width + (mode.width > 1) * (8 + 5 * requests)


class Device:
    def __init__(self, cost, modes=TREES, lag=0):
        self.cost, self.modes, self.policy = cost, modes, WidthPolicy(modes)
        self.random, self.late, self.lag = random.Random(0), [], lag

    def run(self, steps, requests, odds, chain_odds=USELESS, may_sample=True):
        """The share of the best mode's speed that the policy reached."""

        def chances(mode):
            return {
                n: p for n, p in (chain_odds if mode.sampled else odds).items() if n < mode.width
            }

        def tokens(mode):
            return 1 + sum(chances(mode).values())

        self.chosen = []
        for _ in range(steps):
            mode = self.policy.choose(requests, may_sample)
            noise = self.random.uniform(0.9, 1.1) * (4 if self.random.random() < 0.02 else 1)
            draws = list(chances(mode).items()) * requests
            nodes = [node for node, p in draws if self.random.random() < p]
            self.late.append((mode, requests, self.cost(mode, requests) * noise, nodes))
            if len(self.late) > self.lag:
                *step, seconds, nodes = self.late.pop(0)
                self.policy.timed(*step, seconds)
                self.policy.accepted(*step, nodes)
            self.chosen.append(mode)
        speed = sum(map(tokens, self.chosen)) / sum(self.cost(m, requests) for m in self.chosen)
        return speed / max(tokens(mode) / self.cost(mode, requests) for mode in self.modes)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("odds", [GOOD, USELESS])
@pytest.mark.parametrize("requests", [1, 4, 16, 48])
@pytest.mark.parametrize("cost", [gpu, cpu])
def test_comes_close_to_the_best_fixed_width(cost, requests, odds, lag):
    assert Device(cost, lag=lag).run(1000, requests, odds) > 0.96


def test_pauses_probes_and_resumes():
    device = Device(gpu)
    device.run(300, 2, GOOD)
    device.run(1000, 2, USELESS)
    drafted = sum(mode.width > 1 for mode in device.chosen[500:])
    assert 0 < drafted < 30
    device.run(300, 2, GOOD)
    assert device.run(500, 2, GOOD) > 0.96


def test_pauses_soon_after_a_burst_of_acceptance():
    device = Device(gpu)
    device.run(500, 1, USELESS)
    device.run(150, 1, dict.fromkeys(range(1, 16), 1.0))
    assert device.chosen[-1] == Mode(16)
    device.run(200, 1, USELESS)
    assert sum(mode.width > 1 for mode in device.chosen) < 100  # By the mean alone, all 200.


def test_follows_the_load_at_once():
    device = Device(cpu)
    for _ in range(2):
        shares = [device.run(100, requests, GOOD) for requests in (1, 32)]
    assert min(shares) > 0.95


def test_follows_costs_that_change():
    device = Device(lambda mode, requests: 5 * cpu(mode, requests))
    device.run(300, 16, GOOD)
    device.cost = gpu
    device.run(3000, 16, GOOD)
    assert device.run(500, 16, GOOD) > 0.96


@pytest.mark.parametrize("slowed", [TREES, TREES[1:]], ids=["every mode", "drafting"])
def test_recovers_from_a_start_on_a_busy_machine(slowed):
    device = Device(lambda mode, requests: cpu(mode, requests) * (20 if mode in slowed else 1))
    device.run(10, 1, GOOD)
    device.cost = cpu
    device.run(60, 1, GOOD)
    assert device.run(200, 1, GOOD) > 0.95


def test_a_machine_that_speeds_up_does_not_flatter_the_running_mode():
    device = Device(lambda mode, requests: 3 * gpu(mode, requests))
    device.run(1000, 2, USELESS)
    device.cost = gpu
    device.run(300, 2, GOOD)
    assert device.run(200, 2, GOOD) > 0.95


@pytest.mark.parametrize("chain_odds", [dict.fromkeys(range(1, 8), 0.5), {1: 0.5}])
def test_serves_the_faster_of_tree_and_sampled_chain(chain_odds):
    device = Device(gpu, [*TREES, CHAIN])
    device.run(500, 2, GOOD, chain_odds)
    assert device.run(500, 2, GOOD, chain_odds) > 0.95
    device.run(200, 2, GOOD, chain_odds, may_sample=False)
    assert CHAIN not in device.chosen
