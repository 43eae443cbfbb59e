"""Tiny targets with a GPU's value for each default that the CPU platform changes.

No drafter is trained for them, so lattices are compared value by value, or a probe drafts.
"""

import json
from dataclasses import replace

import pytest

from harness.models import tiny
from harness.oracles import reference
from harness.oracles.lattices import assert_served, offline_lattices
from harness.servers.device import ON_GPU
from harness.servers.server import logprobs, rounds
from sglang_lilicorr.hf_target.model import Target

pytestmark = pytest.mark.skipif(ON_GPU, reason="FlashAttention takes no float32")

COMMON = (
    "--speculative-algorithm LILICORR --skip-tokenizer-init --max-running-requests 2 "
    "--sampling-backend flashinfer --cuda-graph-backend-prefill breakable "
    "--cuda-graph-bs-prefill 8 16 32"
)
PROBES = ["gpu_kernels", "gpu_defaults", "steps"]
PROMPT = [*range(10, 23)]


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3_text", marks=pytest.mark.matrix)])
def test_a_prefill_graph_hands_out_the_last_layers_tap(family, serve, tokenizer, tmp_path):
    model = tiny.save_target(family, tmp_path / "target")
    config = replace(tiny.KINDS["LiLiCorr"], target_layer_ids=(0, 3))
    drafter = tiny.save_drafter(tmp_path / "drafter", config)
    flags = f"{COMMON} --attention-backend fa3 --speculative-num-draft-tokens 12"
    flags += " --cuda-graph-backend-decode disabled --disable-overlap-schedule"
    with serve(flags, [*PROBES, "lattices"], drafter, target=tmp_path / "target") as server:
        for prompt in (PROMPT, PROMPT[::-1]):  # The second would get the first one's stale taps.
            case = reference.greedy(model, prompt, 20)
            assert_served(server, case, offline_lattices(drafter, Target(model, tokenizer), case))
        prefills = [line for line in server.log().splitlines() if "Prefill batch" in line]
    assert len(prefills) >= 2 and all("graph: True" in line for line in prefills)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("laguna", "flashinfer"),  # Its window has a pool of its own.
        pytest.param("gemma3_text", "flashinfer", marks=pytest.mark.matrix),
        pytest.param("gemma3_text", "fa3", marks=pytest.mark.matrix),
        pytest.param("laguna", "fa3", marks=pytest.mark.matrix),
    ],
)
def test_a_chain_is_exact_far_past_a_sliding_window(family, backend, serve, tmp_path):
    model = tiny.save_target(family, tmp_path / "target")
    config = tiny.drafter_config(target_layer_ids=(0, 3), sliding_layers=(0,), sliding_window=8)
    drafter = tiny.save_drafter(tmp_path / "drafter", config)
    prompt, expected = reference.greedy(model, PROMPT, 30)
    flags = f"{COMMON} --attention-backend {backend} --speculative-eagle-topk 1"
    with serve(flags, [*PROBES, "oracle_drafts"], drafter, target=tmp_path / "target") as server:
        (server.folder / "oracle.json").write_text(json.dumps(prompt + expected))
        answer = server.generate(prompt, 30, extra={"return_logprob": True})
        assert server.state()["lilicorr"]["verify_forwards"]["eager"] == 0
    assert answer["output_ids"] == expected
    assert rounds([answer]) == [7]  # Every fifth draft is wrong.
    wanted = reference.answer_logprobs(model, prompt, expected)
    assert logprobs(answer) == pytest.approx(wanted, abs=1e-4)
