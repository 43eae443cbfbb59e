"""The bundled drafter goes to its target's weights under any name, and to no other model."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import sglang_lilicorr
from harness.models import tiny
from sglang_lilicorr.bundled import DEMO_DRAFTER, DEMO_TARGET, bundled_drafter


def test_the_package_ships_one_small_drafter_with_its_card():
    (weights,) = Path(sglang_lilicorr.__file__).parent.rglob("*.safetensors")
    assert weights == DEMO_DRAFTER / "model.safetensors"
    assert weights.stat().st_size <= 16_000_000
    assert "lilicorr train" in weights.with_name("README.md").read_text()


@pytest.fixture
def copy(smollm, tmp_path):
    """A folder with the target's configuration, for weights that the test saves."""
    shutil.copy(f"{smollm}/config.json", tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_copy_in_another_type_and_other_shards_gets_it(smollm, copy):
    tensors = {name: x.half() for name, x in load_file(f"{smollm}/model.safetensors").items()}
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    head["model.norm.weight"] = tensors.pop("model.norm.weight").float()
    save_file(tensors, copy / "model-1.safetensors")
    save_file(head, copy / "model-2.safetensors")
    assert bundled_drafter(str(copy)) == DEMO_DRAFTER


def test_a_fine_tune_of_one_matrix_does_not_get_it_even_under_the_targets_id(smollm, copy, hub):
    tensors = load_file(f"{smollm}/model.safetensors")
    name = "model.layers.17.self_attn.v_proj.weight"
    save_file(tensors | {name: tensors[name] + 0.001}, copy / "model.safetensors")
    hub.models[DEMO_TARGET] = copy
    assert bundled_drafter(str(copy)) is None
    assert bundled_drafter(DEMO_TARGET) is None


def test_a_model_of_another_shape_is_told_without_downloading_its_weights(hub, tmp_path):
    tiny.save_target("llama", tmp_path)
    hub.models["some/model"] = tmp_path
    assert bundled_drafter("some/model") is None
    assert hub.downloads == ["config.json"]
