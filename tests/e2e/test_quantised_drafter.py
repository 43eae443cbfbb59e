"""A drafter of the kind that NVIDIA publishes: NVFP4, with windows, sinks and convolutions.

It is not trained for this tiny target, so a probe supplies drafts that are mostly right.
"""

import json

import pytest

from harness.models import tiny
from harness.oracles import reference
from harness.servers.server import logprobs, rounds


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    config = tiny.drafter_config(
        sliding_layers=(0, 1),
        sliding_window=8,
        is_causal=False,
        attention_sinks=True,
        conv_kernel_size=2,
        conv_group_size=16,
        has_embed_tokens=True,
        has_own_lm_head=True,
    )
    stored, _ = tiny.quantized(tiny.random_tensors(config))
    quantization = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "quant_method": "modelopt_fp4"}
    folder = tmp_path_factory.mktemp("drafter")
    return tiny.save_drafter(folder, config, stored, quantization_config=quantization)


def test_its_chain_is_exact(drafter, serve, tmp_path):
    model = tiny.save_target("laguna", tmp_path)
    prompt, expected = reference.greedy(model, list(range(10, 22)), 20)
    flags = "--speculative-algorithm LILICORR --speculative-eagle-topk 1 --skip-tokenizer-init "
    flags += "--max-running-requests 2 --cuda-graph-bs-decode 1"
    with serve(flags, ["oracle_drafts"], drafter, target=tmp_path) as server:
        (server.folder / "oracle.json").write_text(json.dumps(prompt + expected))
        answer = server.generate(prompt, 20, extra={"return_logprob": True})
    assert answer["output_ids"] == expected
    assert rounds([answer]) == [5]  # Every fifth draft is wrong.
    wanted = reference.answer_logprobs(model, prompt, expected)
    assert logprobs(answer) == pytest.approx(wanted, abs=1e-3)
