"""Each family of targets and each kind of drafter, in the real server.

No drafter is trained for the tiny targets, so each lattice is compared value by value.
"""

from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from harness.models import layouts, retargeted, tiny
from harness.oracles import reference
from harness.oracles.lattices import assert_served, offline_lattices
from harness.servers.server import rounds
from harness.servers.versions import BEFORE_1_0, FROM_1_0
from sglang_lilicorr.checkpoint.tensors import expected_shapes
from sglang_lilicorr.cli import app
from sglang_lilicorr.hf_target.model import Target

FIXED = "--speculative-algorithm LILICORR --speculative-num-draft-tokens"
EAGER = "--disable-decode-cuda-graph --disable-overlap-schedule --skip-tokenizer-init"
PROMPT = [*range(10, 21), 3, 21]  # With the drafters' mask token, which the target must still know.


@pytest.mark.parametrize(
    ("family", "kind", "aux_layers", "probes"),
    [
        ("llama", "DFlash2", (0, 3), ["quantised_lm_head"]),
        # CI runs this case on SGLang 1.0.
        pytest.param("qwen2", "DFlash", (1, 3), [], marks=pytest.mark.matrix if BEFORE_1_0 else ()),
        ("qwen3", "reduced DSpark", (0, 2), []),
        ("gemma3_text", "LiLiCorr", (0, 3), []),
        ("llama", "Domino", (0, 2), []),
        pytest.param("llama", "latent", (0, 2), [], marks=FROM_1_0),
        pytest.param(
            "llama", "latent, with YaRN", (0, 2), [], marks=[FROM_1_0, pytest.mark.matrix]
        ),
        pytest.param("gemma4_text", "DFlash", (1, 3), [], marks=pytest.mark.matrix),
    ],
)
def test_the_served_lattice(family, kind, aux_layers, probes, serve, tokenizer, tmp_path, request):
    """Each drafter states a shorter context than the text's. Two count the target's padding."""
    real_tokens = 200 if kind in ("Domino", "DFlash2") else tiny.VOCAB
    model = tiny.save_target(family, tmp_path / "target", unpadded_vocab_size=real_tokens)
    if "quantised_lm_head" in probes:
        model.lm_head.weight.data = torch.mul(*tiny.to_int8(model.lm_head.weight.data))
    config = replace(tiny.KINDS[kind], target_layer_ids=aux_layers, max_position_embeddings=16)
    if real_tokens < tiny.VOCAB:
        config = replace(config, mask_token_id=tiny.VOCAB - 2)
    drafter, case = tiny.save_drafter(tmp_path / "d", config), reference.greedy(model, PROMPT, 20)
    flags, probes = f"{FIXED} 12 {EAGER}", ["steps", "lattices", *probes]
    if family == "qwen2":  # It ignores this key, which must not reach the drafter.
        flags += ' --json-model-override-args {"rope_is_neox_style":false}'
    parent = request.getfixturevalue("zygote")
    if family == "gemma4_text":  # SGLang allows it none of the CPU's attention backends.
        flags += " --attention-backend triton"
        parent = request.getfixturevalue("interpreter_zygote")
    with serve(flags, probes, drafter, parent, tmp_path / "target") as server:
        expected = offline_lattices(drafter, Target(model, tokenizer), case)
        assert_served(server, case, expected)
        assert expected(len(PROMPT)).tokens.max() < real_tokens
        assert server.state()["lilicorr"]["fanout"] == config.topk


def test_without_its_head_a_drafter_serves_the_backbones_lattice(serve, tokenizer, tmp_path):
    model, config = tiny.save_target("llama", tmp_path / "target"), tiny.KINDS["LiLiCorr"]
    drafter, case = (
        tiny.save_drafter(tmp_path / "whole", config),
        reference.greedy(model, PROMPT, 20),
    )
    # A selector of zeros adds nothing to the backbone's scores, and keeps the head's K.
    bare = replace(config, head=None, selector_rank=1, selector_top_k=config.topk)
    zeros = {name: torch.zeros(shape) for name, shape in expected_shapes(bare).items()}
    own = {name: tensor for name, tensor in tiny.random_tensors(config).items() if name in zeros}
    backbone = tiny.save_drafter(tmp_path / "backbone", bare, zeros | own)
    probes = ["steps", "lattices", "without_head"]
    with serve(f"{FIXED} 12 {EAGER}", probes, drafter, target=tmp_path / "target") as server:
        assert_served(server, case, offline_lattices(backbone, Target(model, tokenizer), case))
        with pytest.raises(AssertionError, match="not close"):
            assert_served(server, case, offline_lattices(drafter, Target(model, tokenizer), case))


def test_dspark_scores_as_stocks_does_and_low_acceptance_is_logged_once(serve, tmp_path):
    tiny.save_target("qwen3", tmp_path / "target")
    drafter = tiny.save_drafter(tmp_path / "drafter", tiny.KINDS["DSpark"])
    probes = ["lattices", "stock_dspark"]
    with serve(f"{FIXED} 12 {EAGER}", probes, drafter, target=tmp_path / "target") as server:
        with server.recording("lattices") as ours, server.recording("stock_dspark") as stocks:
            server.generate(PROMPT, 6)
        assert "lilicorr check" not in server.log()
        prompts = [[token, *PROMPT] for token in range(30, 62)]
        server.generate(prompts, 24, ignore_eos=True)
        (line,) = (line for line in server.log().splitlines() if "stays near one" in line)
    assert f"lilicorr check --model-path {tmp_path}/target --draft-model-path {drafter}" in line
    assert len(ours) > 2
    for (candidates, log_probs), stock in zip(ours, stocks, strict=True):
        row = 0
        for tokens, rows, logits in zip(candidates, log_probs, stock["logits"], strict=True):
            wanted = torch.tensor(logits)[tokens].log_softmax(-1)
            found = torch.tensor(rows[row]).log_softmax(-1)
            torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
            row = wanted.argmax()


@pytest.mark.matrix  # CI has its lattice, in tests/drafters.
def test_a_rotated_target_takes_the_same_rounds(
    serve, smollm, trained_drafter, alone, cases, tmp_path
):
    target = retargeted.rotated(smollm, tmp_path / "target")
    files = layouts.speculators(*layouts.model_optimizer(*layouts.read(trained_drafter)))
    drafter = layouts.write(tmp_path / "drafter", *files)
    flags = f"{FIXED} 16 --cuda-graph-bs-decode 1"
    with serve(flags, ["modelslim_in_float32"], drafter, target=target) as server:
        answer = server.generate(cases[0].prompt, 40)
    assert answer["output_ids"] == cases[0].answer
    assert rounds([answer]) == rounds(alone("tree replayed")[:1])


@pytest.mark.matrix
def test_a_gguf_drafter_on_a_quantised_gguf_target(serve, smollm, trained_drafter, cases, tmp_path):
    target = retargeted.as_gguf(smollm, tmp_path / "target.gguf")
    drafter = layouts.write_gguf(
        tmp_path / "d.gguf", *layouts.dflash(*layouts.read(trained_drafter))
    )
    dense = Target.load(str(target), torch.device("cpu"))
    case = reference.greedy(dense.model, cases[0].prompt, 20)
    with serve(f"{FIXED} 16 {EAGER}", ["steps", "lattices"], drafter, target=target) as server:
        expected = offline_lattices(drafter, dense, case)
        steps = assert_served(server, case, expected)
    assert any(step["path"] != list(range(len(step["path"]))) for step in steps)


def test_stock_serves_a_converted_drafter(serve, trained_drafter, cases, tmp_path):
    file = layouts.write_gguf(tmp_path / "d.gguf", *layouts.dflash(*layouts.read(trained_drafter)))
    args = ["convert", "--draft-model-path", str(file), "--output", str(tmp_path / "public")]
    CliRunner().invoke(app, args, catch_exceptions=False)
    flags = "--speculative-algorithm DFLASH --cuda-graph-bs-decode 1"
    with serve(flags, drafter=tmp_path / "public") as server:
        answer = server.generate(cases[0].prompt, 40)
    assert answer["output_ids"] == cases[0].answer
    assert rounds([answer])[0] < 25
