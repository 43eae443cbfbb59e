"""The profile at start, and `lilicorr bench` under random arrivals."""

import json
import re
from pathlib import Path

import pytest

from harness.models import agent
from harness.servers.server import ADMIN_KEY
from sglang_lilicorr.bench.load import take_turn
from sglang_lilicorr.bench.workloads import Workload
from sglang_lilicorr.speculative import monitor


def test_the_profile_is_kept_and_a_broken_one_is_replaced(zygote, models, adding):
    def start(drafts=0):
        paths = "--model-path", models[0], "--speculative-draft-model-path", models[1]
        flags = (
            "--speculative-algorithm LILICORR --disable-decode-cuda-graph --max-running-requests 3"
        )
        flags, probes = f"{flags} --skip-server-warmup", ["scripted_widths"] * bool(drafts)
        with zygote.serve(*paths, flags, "--max-total-tokens 512", probes=probes) as server:
            (server.folder / "script.json").write_text("[4]")
            while sum(server.state()["lilicorr"]["draft_forwards"].values()) < drafts:
                server.generate(adding, 60)
            return server.log()

    log = start(drafts=monitor.TRIES + 20)
    assert re.search(r"timed \d+ steps", log)
    assert "stays near one" not in log  # Neither the profile nor a trained drafter raises it.
    path = Path(re.search(r"reads its step times from (\S+\.json)", start())[1])
    timings = json.loads(path.read_text())
    path.write_text(json.dumps([[load, 5, 0] for load, _, _ in timings]))
    assert "LILICORR timed" in start()
    assert len(json.loads(path.read_text())) > 9


def test_requests_arrive_at_their_times(ours, plain, tokenizer, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    prompts = [agent.prompt(tokenizer, f"Add twice {n}") for n in range(6)]
    arrivals = Workload("all", 6, 0, prompts, 9, request_rate=2.0).arrivals(repeat=0)
    mine, right = (take_turn(one.url, prompts, [9] * 6, 6, 0, arrivals) for one in (ours, plain))
    assert mine.answers == right.answers == [plain.generate(p, 9)["output_ids"] for p in prompts]
    assert arrivals == sorted(arrivals) and arrivals[-1] == pytest.approx(2.5, rel=0.6)
    assert mine.seconds > arrivals[-1]


@pytest.mark.matrix
def test_a_failed_profile_leaves_the_first_guesses(launch, plain, adding, tmp_path):
    with launch("", "harness.probes.agents:failing_profile", SGLANG_CACHE_DIR=tmp_path) as server:
        answer = server.generate(adding, 40)
        assert "starts on its first guesses" in server.log()
    assert answer["output_ids"] == plain.generate(adding, 40)["output_ids"]
    assert answer["meta_info"]["spec_verify_ct"] < len(answer["output_ids"]) - 1
    assert not list(tmp_path.rglob("steps-*.json"))
