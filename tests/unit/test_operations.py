"""The width's reasons and cap, the sources of accepted tokens, and what is made of their counts."""

import io
import re
from collections import Counter
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import msgspec
import prometheus_client
import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from harness.servers.prometheus import ALERTS, DASHBOARD
from harness.servers.server import quiet_port
from harness.speed import simulator
from harness.speed.simulator import STRONG, USELESS, WEAK, cpu, h100, steady
from sglang_lilicorr.cli import app
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.kernels import events
from sglang_lilicorr.metrics.exporter import Exporter
from sglang_lilicorr.metrics.series import HELP, PREFIX
from sglang_lilicorr.metrics.state import state_of
from sglang_lilicorr.speculative.monitor import MIN_HIT_RATE, TRIES, AcceptanceMonitor
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.status.screen import screen_of
from sglang_lilicorr.status.snapshot import Snapshot
from sglang_lilicorr.status.summary import summarise
from sglang_lilicorr.width import reasons
from sglang_lilicorr.width.controller import WidthController
from sglang_lilicorr.width.costs import Load, StepSeconds
from sglang_lilicorr.width.reasons import Choice, Reason

WIDTHS = (1, 2, 4, 8, 16)
GPU_WIDTHS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
ONE_RANK = SimpleNamespace(is_leader=True, count=1)


class Request:
    cache_salt = None
    grammar = None
    is_retracted = False
    output_ids = ()
    kv = SimpleNamespace(kv_committed_len=100)

    def __init__(self, temperature=1.0, **custom_params):
        self.sampling_params = SimpleNamespace(
            temperature=temperature, top_k=1, max_new_tokens=None, custom_params=custom_params
        )

    def finished(self):
        return False


def take_step(controller, requests=1):
    mode = SimpleNamespace(is_decode=lambda: True, is_extend=lambda: False)
    reqs = [Request() for _ in range(requests)]
    batch = SimpleNamespace(reqs=reqs, forward_mode=mode, after_idle_gap=True)
    controller.poll(batch)
    return controller.choose(batch)


def new_monitor():
    config = SimpleNamespace(shape=DraftShape(6, 3, 2), uses_lookup=True, advice="check")
    return AcceptanceMonitor(config, ONE_RANK)


def count(monitor, run, found=(0,) * 5, match_length=2, req=None, seconds=None):
    """The drafter's best guesses are 1, 2 and 3, and its second best 11, 12 and 13."""
    tokens = torch.tensor([[1, 2, 3, 0, 0], [11, 12, 13, 0, 0], found]).T.unsqueeze(0)
    edges = SimpleNamespace(tokens=tokens, request_features=torch.tensor([[0.0, match_length]]))
    notes = monitor.observe(edges, seconds)
    tokens.fill_(-1)  # Under overlap scheduling, the next draft comes before the count.
    monitor.count(notes, [req or Request()], [run])


def report_after(steps, run=(1, 2, 9), widths=WIDTHS):
    """Return a scheduler's fields after steps that each took twice as long as a pause."""
    controller = WidthController(widths, 40, ONE_RANK, "cpu", lambda _req: True)
    monitor = new_monitor()
    for _ in range(steps):
        take_step(controller)
        count(monitor, [*run], seconds=StepSeconds(2.0, 1.0))
    return controller.report() | monitor.report()


def snapshot_of(*reports, model="a model"):
    return Snapshot(model, [state_of(report) for report in reports], 0.0)


@pytest.mark.parametrize(
    ("drafter", "requests", "expected"),
    [(WEAK, 48, Reason.LOAD), (USELESS, 48, Reason.CHOSEN), (USELESS, 1, Reason.CHOSEN)],
    ids=["a large batch", "a useless drafter under load", "a useless drafter"],
)
def test_a_pause_is_blamed_on_the_load_only_if_a_lone_request_would_draft(
    drafter, requests, expected
):
    device = simulator.Device(cpu, WIDTHS)
    device.run(steady(1, 300), drafter)
    device.run(steady(requests, 100), drafter)
    load = Load(requests, 300 * requests)
    choices = Counter()
    for _ in range(20):
        width = device.policy.choose(load)
        choices[width, device.policy.reason_for(load, width)] += 1
    assert choices[1, expected] >= 18
    assert max(device.policy.expected_speedups(load)) == 1


@pytest.mark.parametrize(
    ("drafter", "requests", "cap", "expected"),
    [(WEAK, 48, 16, True), (WEAK, 1, 1, True), (USELESS, 48, 16, False), (WEAK, 1, 2, False)],
    ids=["a large batch", "a cap of 1", "a useless drafter", "a cap that leaves a draft"],
)
def test_only_the_load_or_a_cap_holds_drafting_back(drafter, requests, cap, expected):
    """A step that is held back takes no part in the search for a window."""
    device = simulator.Device(cpu, WIDTHS)
    device.run(steady(1, 300), drafter)
    device.run(steady(requests, 100), drafter)
    controller = WidthController(WIDTHS, 40, ONE_RANK, "cpu", lambda _req: True)
    controller.policy = device.policy
    controller.cap(cap)
    held_back = []
    for _ in range(20):
        take_step(controller, requests)
        held_back.append(controller.is_held_back())
    assert held_back.count(expected) >= 18


def test_the_policy_chooses_and_explores_only_under_its_cap():
    device = simulator.Device(h100, GPU_WIDTHS)
    device.policy.cap(6)
    device.run(steady(1, 300), STRONG)
    assert max(device.chosen) == Counter(device.chosen).most_common(1)[0][0] == 6
    assert device.policy.reason_for(Load(1, 300), device.chosen[-1]) is Reason.CAPPED
    device.policy.cap(32)
    assert device.run(steady(1, 300), STRONG) > 0.97


@pytest.mark.parametrize(("is_on_all_ranks", "late_steps"), [(True, 0), (False, 1)])
def test_a_cap_overrules_the_vote_under_way_only_if_all_ranks_have_it(is_on_all_ranks, late_steps):
    ranks = SimpleNamespace(is_leader=True, count=2, start_vote=lambda n, _votes: lambda: n)
    controller = WidthController(WIDTHS, 40, ranks, "cpu", lambda _req: True)
    assert [take_step(controller) > 1 for _ in range(2)] == [False, True]
    controller.cap(1, is_on_all_ranks)
    assert sum(take_step(controller) > 1 for _ in range(3)) == late_steps
    assert controller.report()["steps_by_reason"]["capped"] == {"1": 3 - late_steps}


def test_the_time_of_a_duel_counts_against_the_speedup(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(events, "time", clock)
    controller = WidthController(WIDTHS, 40, ONE_RANK, "cpu", lambda _req: False)
    excess = []
    for side_seconds, is_duel in ((3.0, True), (0.5, False), (0.0, False), (0.0, False)):
        take_step(controller)
        clock.now += side_seconds
        controller.restart_clock(is_duel)
        clock.now += 100
        spent, without_draft = controller.step_seconds()
        excess.append(spent - without_draft)
    assert excess == pytest.approx([0, 3, 0.5, 0])

    report = report_after(3) | {
        "window_search_seconds": controller.report()["window_search_seconds"]
    }
    snapshot = snapshot_of(report)
    assert "window takes 50% of the time" in summarise(snapshot, snapshot).answer


def test_the_logs_line_is_a_sentence():
    steps = Counter({Choice(4, Reason.CAPPED): 5, Choice(2, Reason.CHOSEN): 31})
    steps[Choice(1, Reason.LOAD)] = 4
    assert reasons.summarise(steps) == (
        "Of LILICORR's last 40 steps, 31 had width 2, 5 had width 4 under lilicorr_max_width and 4 "
        "had no draft because of the load."
    )


@pytest.mark.parametrize(
    ("run", "found", "match_length", "sources"),
    [
        ([1, 12, 3, 9], [7, 7, 7, 7, 7], 2, "DDD"),
        ([7, 8, 9, 0, 0, 9], [7, 8, 9, 0, 0], 2, "LLLLL"),
        ([1, 12, 3, 4, 9], [1, 12, 3, 4, 5], 2, "DLDL"),
        ([7, 12, 13, 9], [7, 8, 13, 0, 0], 2, "LDD"),
        ([11, 12, 9], [11, 12, 0, 0, 0], 0, "DD"),
        ([7], [7, 8, 9, 0, 0], 2, ""),
    ],
    ids=["drafter", "lookup", "both", "off the chain", "no match", "cut at a stop"],
)
def test_each_accepted_token_has_one_source(run, found, match_length, sources):
    monitor = new_monitor()
    count(monitor, run, found, match_length)
    assert monitor.report()["accepted_by_depth"] == {
        "drafter": [int(source == "D") for source in sources.ljust(5)[:3]],
        "lookup": [int(source == "L") for source in sources.ljust(5)],
    }


def test_only_fair_guesses_judge_a_drafter_and_a_swap_starts_afresh(caplog):
    monitor = new_monitor()
    for _ in range(TRIES):
        count(monitor, [9], req=Request(temperature=2.0))
        count(monitor, [9], req=Request(speculate=False))
        count(monitor, [])
    counts = monitor.report()
    assert (counts["verifies"], counts["drafts"]) == (2 * TRIES, TRIES)
    assert counts["drafter_hit_rate"] is None
    for swaps in (1, 2):
        for _ in range(TRIES + 9):
            count(monitor, [7, 9], found=[7] * 5)
        assert monitor.report()["is_drafter_broken"]
        assert caplog.text.count("stays near one") == swaps
        monitor.count_swap()
        assert not monitor.report()["is_drafter_broken"]


def test_our_labels_win_over_extra_ones_of_the_same_name():
    registry = prometheus_client.CollectorRegistry()
    kinds = prometheus_client.Counter, prometheus_client.Gauge
    exporter = Exporter({"source": "eu"}, *(partial(kind, registry=registry) for kind in kinds))
    for steps in (0, 3, 5):
        exporter.update(report_after(steps))
    labels = {"source": "drafter", "depth": "2"}
    assert registry.get_sample_value(f"{PREFIX}accepted_tokens_total", labels) == 5
    assert registry.get_sample_value(f"{PREFIX}estimated_speedup", {"source": "eu"}) == 1.5


def test_the_examples_and_the_docs_name_the_series_that_exist():
    examples = ALERTS.read_text() + DASHBOARD.read_text()
    assert set(re.findall(rf"{PREFIX}(\w+)", examples)) == set(HELP) - {"estimated_speedup"}
    assert f"hit_rate < {MIN_HIT_RATE}\n" in examples
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    assert [name for name in HELP if f"`{name}`" not in page] == []


def test_status_adds_up_the_schedulers_and_judges_by_the_recent_steps():
    earlier = snapshot_of(report_after(10, run=[1]), report_after(0))
    summary = summarise(earlier, snapshot_of(report_after(10, run=[1]), report_after(2)))
    assert (summary.recent.steps, summary.recent.estimated_speedup) == (2, 1.5)
    assert summary.verdict == "paying_off"
    assert summary.since_start.tokens_per_verify == 16 / 12
    assert summarise(earlier, earlier).verdict == "not_paying_off"


def test_a_watch_outlasts_a_restart_of_the_server(monkeypatch):
    replies = [snapshot_of(report_after(9)), LiLiCorrError("down"), snapshot_of(report_after(4))]

    def take_snapshot(*_):
        reply = replies.pop(0) if replies else KeyboardInterrupt()
        if isinstance(reply, BaseException):
            raise reply
        return reply

    monkeypatch.setattr(import_module("sglang_lilicorr.cli.status"), "take_snapshot", take_snapshot)
    result = CliRunner().invoke(app, "status --server here --watch --json --interval 0.1")
    down, back = map(msgspec.json.decode, result.output.splitlines())
    assert (down, back["recent"]["steps"], result.exit_code) == ({"error": "down"}, 4, 0)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_gpus_widths_fit_the_screen_and_a_models_name_stays_text(steps):
    snapshot = snapshot_of(report_after(steps, widths=GPU_WIDTHS), model="[/red]\x1b[2J")
    console = Console(file=io.StringIO(), width=80)
    console.print(screen_of(summarise(snapshot, snapshot), "here"))
    screen = console.file.getvalue()
    assert screen.startswith("here serves [/red] [2J\n")
    assert len(screen.splitlines()) < 24 and "…" not in screen


@pytest.mark.parametrize(("option", "advice"), [("", "Check --server"), ("--interval nan", "0.1")])
def test_status_names_what_is_wrong(option, advice):
    result = CliRunner().invoke(app, f"status --server 127.0.0.1:{quiet_port()} {option}")
    assert isinstance(result.exception, LiLiCorrError) and advice in str(result.exception)
