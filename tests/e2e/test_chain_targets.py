"""Targets that cannot take a tree, with a drafter of the kind that NVIDIA publishes for them.

No drafter is trained for these tiny targets, so a probe supplies drafts that are mostly right.
"""

import json
from pathlib import Path

import pytest

from harness import reference, tiny
from harness.servers import logprobs, rounds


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


@pytest.mark.parametrize(
    ("kind", "parent", "flags", "reason"),
    [
        ("laguna", "zygote", "--cuda-graph-bs-decode 1", "sliding windows"),
        ("lfm2", "interpreter_zygote", "--disable-cuda-graph", "recurrent"),
    ],
)
def test_gets_an_exact_chain_and_one_log_line(
    kind, parent, flags, reason, drafter, request, tmp_path
):
    model = tiny.save_target(kind, tmp_path)
    prompt, expected = reference.greedy(model, list(range(10, 22)), 20)
    with request.getfixturevalue(parent).serve(
        "--model-path",
        Path(tmp_path),
        "--speculative-algorithm LILICORR --speculative-draft-model-path",
        drafter,
        "--dtype float32 --skip-tokenizer-init --skip-server-warmup",
        "--max-total-tokens 512 --max-running-requests 2",
        flags,
        probes=["oracle_drafts"],
    ) as server:
        (server.folder / "oracle.json").write_text(json.dumps(prompt + expected))
        answer = server.generate(prompt, 20, extra={"return_logprob": True})
        (line,) = (line for line in server.log().splitlines() if "not a tree" in line)
        shape = server.state()["lilicorr"]
    assert reason in line
    assert (shape["width"], shape["fanout"]) == (6, 1)
    assert answer["output_ids"] == expected
    assert rounds([answer]) == [5]  # Every fifth draft is wrong.
    wanted = reference.answer_logprobs(model, prompt, expected)
    # SGLang keeps convolution states in bfloat16, and commits no other type on a CPU.
    assert logprobs(answer) == pytest.approx(wanted, abs=0.03 if kind == "lfm2" else 1e-3)
