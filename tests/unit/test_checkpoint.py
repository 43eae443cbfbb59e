"""The strict loader."""

import json

import pytest
import torch

from harness.models import tiny
from sglang_lilicorr.checkpoint.config import LAGUNA, MUSE
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.parse import parse_config
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.errors import LiLiCorrError

CONFIG = tiny.drafter_config()
GEOMETRY = [
    *("architectures", "block_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "rms_norm_eps"),
    *("rope_theta", "mask_token_id", "target_layer_ids"),
    *(f"lilicorr_{name}" for name in vars(CONFIG.head)),
]


def edited(**changes):
    raw = public_config(CONFIG)
    for key, value in changes.items():
        (raw["dflash_config"] if key in raw["dflash_config"] else raw)[key] = value
    return raw


@pytest.mark.parametrize("key", GEOMETRY)
def test_a_missing_key_is_named(key):
    raw = public_config(CONFIG)
    (raw if key in raw else raw["dflash_config"]).pop(key)
    with pytest.raises(LiLiCorrError, match=f"`{key}` is missing"):
        parse_config(raw)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "8") for key in GEOMETRY),
        ("block_size", 1),
        ("hidden_size", True),
        ("lilicorr_candidate_topk", 6),
        ("lilicorr_num_heads", 5),
        ("lilicorr_logit_scale", float("nan")),
        ("lilicorr_factor_dims", 16),
        ("lilicorr_enabled", False),
        ("mask_token_id", tiny.VOCAB),
        ("target_layer_ids", [2, 0]),
        ("num_target_layers", 2),
        ("layer_types", ["full_attention"]),
        ("projector_type", "domino"),
        ("rope_is_neox_style", "no"),
        ("input_embedding_scale", -8.0),
        ("partial_rotary_factor", 0.33),
        ("hidden_act", "gelu"),
        ("attention_mode", "linear"),
        ("attention_modes", ["mla", "gqa"]),
        ("conditional_head", "transformer"),
        ("use_hc", True),
        ("mlp_bias", True),
        ("draft_vocab_size", 100),
        ("is_causal", "no"),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(LiLiCorrError, match=key):
        parse_config(edited(**{key: value}))


@pytest.mark.parametrize("name", ["Lfm2DSparkDraftModel", "LingDSparkModel"])
def test_other_names_for_dspark(name):
    config = tiny.KINDS["DSpark"]
    raw = public_config(config)
    assert parse_config(raw | {"architectures": [name]}) == parse_config(raw)


def test_muses_files_leave_out_the_vocabulary_and_that_its_windows_see_the_whole_block():
    raw = public_config(tiny.drafter_config(head=None, sliding_layers=(0, 1), sliding_window=8))
    del raw["vocab_size"]
    config = parse_config(raw | {"architectures": [MUSE]})
    assert (config.kind, config.vocab_size, config.is_causal) == ("DFlash", 202_048, False)
    assert parse_config(public_config(config)) == config


@pytest.mark.parametrize("gating", [None, "per-head", "per-element"])
def test_laguna_is_written_as_it_is_read(gating, tmp_path):
    config = tiny.drafter_config(head=None, family=LAGUNA, gating=gating, swiglu=(1.7, 7.0))
    assert load_drafter(tiny.save_drafter(tmp_path, config))[0] == config
    with pytest.raises(LiLiCorrError, match="`gating` is"):
        parse_config(public_config(config) | {"gating": ["sigmoid"]})


def test_convolutions_need_both_keys():
    with pytest.raises(LiLiCorrError, match="conv_group_size"):
        parse_config(edited(conv_kernel_size=2))


def test_head_width_zero_is_the_backbones():
    assert parse_config(edited(lilicorr_hidden_size=0)).head.hidden_size == CONFIG.hidden_size


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("fc.weight", None, "fc.weight is missing"),
        ("lilicorr.in_head.bias", None, "lilicorr.in_head.bias is missing"),
        ("layers.2.mlp.up_proj.weight", torch.ones(1), "layers.2.mlp.up_proj.weight is unexpected"),
        ("norm.weight", torch.ones(63), r"norm.weight has shape \[63\], not \[64\]"),
        ("norm.weight", torch.ones(64, dtype=torch.int8), "norm.weight is torch.int8"),
        ("model.norm.weight", torch.ones(64), "norm.weight is stored twice"),
    ],
)
def test_a_bad_tensor_is_named(name, tensor, message, tmp_path):
    tensors = tiny.random_tensors(CONFIG) | {name: tensor}
    tiny.save_drafter(tmp_path, CONFIG, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(LiLiCorrError, match=message):
        load_drafter(tmp_path)


def test_names_may_start_with_model(tmp_path):
    tensors = tiny.random_tensors(CONFIG)
    tiny.save_drafter(tmp_path, CONFIG, {f"model.{k}": v for k, v in tensors.items()})
    torch.testing.assert_close(load_drafter(tmp_path)[1], tensors)


def test_nvfp4_weights_load_as_their_values(tmp_path):
    stored, values = tiny.quantized(tiny.random_tensors(CONFIG))
    tiny.save_drafter(tmp_path, CONFIG, stored | {"fc.input_scale": torch.ones(())})
    torch.testing.assert_close(load_drafter(tmp_path)[1], values)


@pytest.mark.parametrize("scale", ["fc.weight_scale", "fc.weight_scale_2"])
def test_nvfp4_scales_are_required(scale, tmp_path):
    stored, _ = tiny.quantized(tiny.random_tensors(CONFIG))
    del stored[scale]
    with pytest.raises(LiLiCorrError, match=f"{scale},"):
        load_drafter(tiny.save_drafter(tmp_path, CONFIG, stored))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows(encoding, tmp_path):
    text = json.dumps(public_config(CONFIG), indent=2).replace("\n", "\r\n")
    (tiny.save_drafter(tmp_path, CONFIG) / "config.json").write_bytes(text.encode(encoding))
    assert load_drafter(tmp_path)[0] == CONFIG


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json cannot be read"),
        ("config.json", b'{"a": 1,\n}', "not valid JSON.*line 2"),
        ("config.json", b"[]", "one JSON object"),
        ("config.json", b'{"block_size": 6, "block_size": 8}', "`block_size` twice"),
        ("model.safetensors", None, "no .safetensors file"),
        ("model.safetensors", b"\x10\0\0\0\0\0\0\0{", "model.safetensors cannot be read"),
        ("mask_embedding.pt", b"", "mask_embedding.pt"),
    ],
)
def test_a_bad_file_is_named(file, content, message, tmp_path):
    path = tiny.save_drafter(tmp_path, CONFIG) / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(LiLiCorrError, match=message):
        load_drafter(tmp_path)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(LiLiCorrError, match="neither a folder nor a Hub model"):
        load_drafter(tmp_path / "typo")
