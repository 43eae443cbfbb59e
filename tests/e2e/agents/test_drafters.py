"""A window on the drafter's context, packed weights, and the maths of Laguna and MiniMax."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.models import layouts, tiny
from harness.oracles import reference
from harness.oracles.lattices import offline_lattices
from harness.servers.server import rounds
from harness.servers.versions import FROM_1_0
from sglang_lilicorr.checkpoint.config import LAGUNA
from sglang_lilicorr.checkpoint.export import backbone_only
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.hf_target.model import Target

OWN = "harness.probes.features:"
CHAIN = "--speculative-eagle-topk 1"


def drafts(server, prompt, count=30):
    with server.recording("steps") as steps:
        answer = server.generate(prompt, count)
    return answer, [step["tokens"] for step in steps][: rounds([answer])[0]]


def stocks_drafts(launch, flags, drafter, prompt, *probes):
    with (
        launch(flags, OWN + "stock_drafts", *probes, algorithm="DFLASH", drafter=drafter) as stock,
        stock.recording("drafts") as blocks,
    ):
        answer = stock.generate(prompt, 30)
    return blocks[: rounds([answer])[0]]


@pytest.fixture(scope="module")
def long_prompt(plain, adding):
    return adding + plain.generate(adding, 70)["output_ids"] + adding


def test_a_window_gives_stocks_drafts(launch, models, long_prompt, tmp_path):
    drafter = tiny.save_drafter(tmp_path, *backbone_only(*load_drafter(models[1])))
    flags = "--speculative-draft-window-size 8 --page-size 4 --speculative-dflash-block-size 6"
    with launch(f"{flags} {CHAIN}", drafter=drafter) as server:
        _, ours = drafts(server, long_prompt)
    assert ours == stocks_drafts(launch, flags, drafter, long_prompt)


@FROM_1_0
@pytest.mark.matrix
def test_a_latent_drafter_gives_stocks_drafts(launch, models, long_prompt, tmp_path):
    latent = tiny.KINDS["latent, with YaRN"]
    own = ("latent", "head_dim", "rotary_dim", "rope_is_neox_style", "rope_scaling")
    config = backbone_only(*load_drafter(models[1]))[0]
    config = replace(config, **{name: getattr(latent, name) for name in own})
    drafter = tiny.save_drafter(
        tmp_path, replace(config, num_key_value_heads=config.num_attention_heads)
    )
    flags = "--speculative-dflash-block-size 6"
    with launch(f"{flags} {CHAIN}", drafter=drafter) as server:
        _, ours = drafts(server, long_prompt)
    assert ours == stocks_drafts(launch, flags, drafter, long_prompt)
    assert len({*map(tuple, ours)}) > 10


@pytest.mark.parametrize("backend", ["flashinfer", pytest.param("fa3", marks=pytest.mark.matrix)])
def test_a_window_leaves_lookup_the_whole_text(backend, launch, plain, long_prompt):
    flags = "--speculative-draft-window-size 4 --page-size 32 --speculative-num-draft-tokens 16"
    with launch(
        f"{flags} --speculative-adaptive --attention-backend {backend}", "gpu_kernels"
    ) as server:
        with server.scripted(16, 1, 16) as steps:
            answer = server.generate(long_prompt, 60)
        assert server.state()["lilicorr"]["widths"] == [1, 2, 4, 8, 16]
    assert answer["output_ids"] == plain.generate(long_prompt, 60)["output_ids"]
    assert max(len(step["path"]) for step in steps) > 10  # Deeper than the drafter's block.


def test_packed_weights_give_the_drafts_of_expanded_ones(launch, models, adding, plain, tmp_path):
    raw, tensors = layouts.nvfp4(*layouts.read(models[1]))
    for name in [name for name in tensors if name.endswith("_scale_2")]:  # Fused parts share one.
        first = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        tensors[name] = tensors[
            first.replace("up_proj", "gate_proj")
            if "layers" in name and "lilicorr" not in name
            else first
        ]
    drafter, flags = layouts.write(tmp_path, raw, tensors), "--speculative-num-draft-tokens 16"
    with launch(flags, drafter=drafter) as server:
        _, expanded = drafts(server, adding)
    with (
        launch(flags, OWN + "marlin", drafter=drafter) as server,
        server.recording("packed") as kinds,
    ):
        answer, packed = drafts(server, adding)
        assert "keeps 9 linear layers quantised" in server.log()
    assert {*kinds} == {"torch.uint8"} and packed == expanded
    assert answer["output_ids"] == plain.generate(adding, 30)["output_ids"] and len(packed) < 20


@pytest.mark.parametrize(
    "gating", ["per-head", pytest.param("per-element", marks=pytest.mark.matrix)]
)
def test_laguna_with_minimaxs_norms_and_activation_drafts_as_under_stock(
    gating, launch, models, adding, tokenizer, tmp_path
):
    config = backbone_only(*load_drafter(models[1]))[0]
    config = replace(config, family=LAGUNA, gating=gating, swiglu=(1.7, 1.5))
    tensors = tiny.random_tensors(config)
    for layer in range(config.num_hidden_layers):
        name = f"layers.{layer}.self_attn.{{}}_proj.weight"
        tensors[name.format("qkv")] = torch.cat([tensors.pop(name.format(x)) for x in "qkv"])
    drafter = tiny.save_drafter(tmp_path, config, tensors, use_gemma_norm=True)
    with launch(CHAIN, OWN + "uncompiled", drafter=drafter) as server:
        _, ours = drafts(server, adding)
    assert ours == stocks_drafts(launch, "", drafter, adding, OWN + "uncompiled")

    model = AutoModelForCausalLM.from_pretrained(models[0]).eval()
    lattice_at = offline_lattices(
        drafter, Target(model, tokenizer), reference.greedy(model, adding, 30)
    )
    assert lattice_at(len(adding)).tokens[0, :, 0].tolist() == ours[0][1:]
