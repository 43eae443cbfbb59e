"""The width policy on simulated devices."""

from copy import deepcopy
from functools import cache
from statistics import mean

import pytest

from harness.speed import simulator
from harness.speed.bursts import CHAT, OUR_KERNELS, TORCH_OPERATORS, speed_over_plain
from harness.speed.simulator import COPYING, STRONG, USELESS, WEAK, cpu, h100, steady
from sglang_lilicorr.width import profile
from sglang_lilicorr.width.costs import Load
from sglang_lilicorr.width.policy import LUCK_SPREAD

WIDTHS = {h100: (1, 2, 4, 6, 8, 12, 16, 24, 32), cpu: (1, 2, 4, 8, 16)}
TRAFFIC = {
    "one": steady(1, 1000),
    "four": steady(4),
    "sixteen": steady(16),
    "bursts": simulator.bursts(),
    "draining": 3 * simulator.draining(),
}


@cache
def profiled(cost):
    return simulator.Device(cost, WIDTHS[cost])


def cold(cost, seed=0):
    device = deepcopy(profiled(cost))
    device.random.seed(seed)
    return device


@pytest.mark.slow
@pytest.mark.parametrize("traffic", TRAFFIC)
@pytest.mark.parametrize("drafter", [STRONG, WEAK, USELESS], ids=["strong", "weak", "useless"])
@pytest.mark.parametrize("cost", WIDTHS)
def test_within_three_percent_of_an_oracle_from_a_cold_start(cost, drafter, traffic):
    shares = [cold(cost, seed).run(TRAFFIC[traffic], drafter) for seed in range(3)]
    assert mean(shares) > 0.97 and min(shares) > 0.95


@pytest.mark.parametrize("drafter", [STRONG, WEAK], ids=["strong", "weak"])
@pytest.mark.parametrize("cost", WIDTHS)
def test_the_first_request_runs_at_a_good_width(cost, drafter):
    assert cold(cost).run(steady(1, 80), drafter) > 0.93


@pytest.mark.parametrize("cost", WIDTHS)
def test_a_new_batch_size_needs_no_trials(cost):
    device = cold(cost)
    device.run(steady(2), STRONG)
    assert device.run([40, 5, 23, 11, 17, 31], STRONG) > 0.95


@pytest.mark.parametrize("cost", WIDTHS)
def test_long_contexts_and_sampling(cost):
    assert cold(cost).run(simulator.bursts(), WEAK, length=6000, is_sampling=True) > 0.97


@pytest.mark.parametrize("pace", [0.1, 1, 5])
def test_the_profile_keeps_to_its_time(pace):
    device = simulator.Device(lambda load, width: pace * cpu(load, width))
    assert 0 < device.profile_seconds < profile.SECONDS + 2


@pytest.mark.slow
def test_the_widths_in_between_pay_on_a_gpu_alone():
    def gain(cost, requests):
        sparse = simulator.Device(cost, WIDTHS[cpu])
        sparse.run(steady(requests), STRONG)
        dense = simulator.Device(cost, (1, 2, 4, 6, 8, 12, 16))
        dense.run(steady(requests), STRONG)
        return dense.speed / sparse.speed

    assert gain(h100, 25) > 1.04
    assert gain(cpu, 8) < 1.03


def test_pauses_probes_and_resumes():
    """In one run of ten, a probe is lucky and is followed by some twenty more drafts."""
    drafts = []
    for device in (cold(h100, seed) for seed in range(5)):
        device.run(steady(2, 300), STRONG)
        device.run(steady(2, 1000), USELESS)
        drafts.append(sum(width > 1 for width in device.chosen[500:]))
        device.run(steady(2, 300), STRONG)
        assert device.run(steady(2), STRONG) > 0.97
    assert min(drafts) > 0 and mean(drafts) < 30


def test_a_long_pause_seldom_consults_the_models(monkeypatch):
    device, calls = cold(cpu), []
    device.run(steady(16), USELESS)
    for name in ("seconds", "refine"):
        own = getattr(device.policy.costs, name)
        monkeypatch.setattr(device.policy.costs, name, lambda x, f=own: calls.append(x) or f(x))
    device.run(steady(16, 400), USELESS)
    assert 200 <= len(calls) < 240


def test_pauses_soon_after_a_burst_of_acceptance():
    device = cold(h100)
    device.run(steady(1), USELESS)
    device.run(steady(1, 200), COPYING)
    assert device.chosen[-1] >= 24
    device.run(steady(1, 200), USELESS)
    assert sum(width > 1 for width in device.chosen) < 100  # By the mean alone, all 200.


@pytest.mark.parametrize("slowed", [(1, 2, 4, 8, 16), (2, 4, 8, 16)], ids=["all", "drafting"])
def test_recovers_from_a_profile_of_a_busy_machine(slowed):
    device = simulator.Device(
        cpu, profiled=lambda load, w: cpu(load, w) * (4 if w in slowed else 1)
    )
    device.run(steady(1), STRONG)
    assert device.run(steady(1), STRONG) > 0.97


def test_a_change_of_pace_does_not_flatter_the_running_width():
    device, shares = cold(cpu), []
    for pace in (3, 1, 0.5, 2):
        device.cost = lambda load, width, pace=pace: pace * cpu(load, width)
        shares.append(device.run(steady(4, 300), STRONG))
    assert mean(shares) > 0.97 and min(shares) > 0.95


@pytest.mark.parametrize("clients", [8, 16, 48])
@pytest.mark.parametrize("machine", [TORCH_OPERATORS, OUR_KERNELS], ids=["torch", "kernels"])
def test_a_burst_ends_about_as_soon_as_under_plain_decoding(machine, clients):
    assert speed_over_plain(machine, CHAT, clients, LUCK_SPREAD) > 0.97


@pytest.mark.parametrize(("machine", "clients"), [(TORCH_OPERATORS, 16), (OUR_KERNELS, 8)])
def test_a_policy_that_ignores_the_drain_loses_in_a_burst(machine, clients):
    assert speed_over_plain(machine, CHAT, clients, luck_spread=0.0) < 0.95


def test_caution_costs_a_lone_request_nothing():
    assert speed_over_plain(OUR_KERNELS, CHAT, 1, LUCK_SPREAD) > 1.5


def test_requests_at_their_last_token_get_no_draft():
    policy = cold(h100).policy
    assert policy.choose(Load(2, 600, ending=2)) == 1 < policy.choose(Load(2, 600, ending=1))
