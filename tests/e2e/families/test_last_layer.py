"""On each family, a drafter reads the last layer, and the model's own checkpoint is an update."""

import random

import pytest
import torch

from harness.models import families, tiny
from harness.oracles import reference
from harness.oracles.lattices import assert_served, offline_lattices
from harness.servers.device import ON_GPU
from harness.stand_ins.weight_updates import from_disk
from sglang_lilicorr.hf_target.model import Target

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(ON_GPU, reason="these tiny heads are too small for a GPU's kernels"),
]

FLAGS = (
    "--speculative-algorithm LILICORR --speculative-num-draft-tokens 8 --dtype float32 "
    "--skip-server-warmup --disable-decode-cuda-graph --disable-overlap-schedule "
    "--max-running-requests 2 --max-total-tokens 2048 --max-mamba-cache-size 16 "
    "--swa-full-tokens-ratio 0.8 --speculative-draft-model-path"
)
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("name", "aux_layers", "rope"),
    [
        ("qwen3_5_text", (0, 3), None),
        ("qwen3_next", (3,), LINEAR),
        ("deepseek_v3", (0, 3), YARN),
        ("llama4_text", (0, 3), None),
        ("gpt_oss", (0, 3), None),
        ("nemotron_h", (0, 3), None),
        ("lfm2", (0, 3), None),
        ("kimi_linear", (0, 3), None),
    ],
)
def test_the_served_lattice(name, aux_layers, rope, zygote, tmp_path):
    """The drafter also states a context of 32 tokens, and the prompt is longer."""
    torch.manual_seed(0)
    families.save(name, families.untrained(name), target := tmp_path / "target")
    model = families.load(target)
    config = tiny.drafter_config(
        vocab_size=32, target_layer_ids=aux_layers, max_position_embeddings=32, rope_scaling=rope
    )
    drafter = tiny.save_drafter(tmp_path / "drafter", config)
    # An untrained model may end its answer at once, so take the first prompt with a longer one.
    prompts = (families.text(random.Random(seed), 90) for seed in range(1, 50))
    cases = (reference.greedy(model, prompt, 20) for prompt in prompts)
    case = next(case for case in cases if len(case.answer) > 8)
    expected = offline_lattices(drafter, Target(model, families._tokenizer()), case)
    probes = ["steps", "lattices"]
    with zygote.serve("--model-path", target, FLAGS, drafter, probes=probes) as server:
        assert_served(server, case, expected)
        assert from_disk(server, drafter).json()["message"] == f"The drafter is now {drafter}."
        assert from_disk(server, target).json()["message"] == "Succeeded to update model weights."
