"""Published drafters' config.json files."""

import json

import pytest

from sglang_lilicorr.checkpoint.parse import parse_config
from sglang_lilicorr.checkpoint.public import public_config

ALL_FIVE = (0, 1, 2, 3, 4)
SETTINGS = {
    "lilicorr_nemotron35_bolt": {
        "kind": "LiLiCorr",
        "num_slots": 7,
        "topk": 8,
        "sliding_layers": ALL_FIVE,
        "sliding_window": 1024,
        "attention_sinks": True,
        "is_causal": False,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "rope_theta": 1e4,
    },
    "dflash_qwen3-8b_b16": {
        "kind": "DFlash",
        "num_slots": 15,
        "target_layer_ids": (1, 9, 17, 25, 33),
        "mask_token_id": 151669,
        "sliding_layers": (),
        "is_causal": None,
        "rope_theta": 1e6,
    },
    "dflash2_zlab_qwen3.8-27b": {
        "kind": "DFlash2",
        "num_slots": 7,
        "topk": 16,
        "selector_rank": 256,
        "conv_kernel_size": 2,
        "sliding_layers": ALL_FIVE,
        "sliding_window": 2048,
        "is_causal": False,
        "rope_theta": 1e7,
    },
    "speculators_dflash_qwen3.6-35b-a3b": {
        "kind": "DFlash",
        "num_slots": 15,
        "target_layer_ids": (1, 10, 19, 28, 37),
        "draft_vocab_size": None,
        "num_hidden_layers": 8,
        "rope_theta": 1e7,
        "rope_scaling": {
            "rope_type": "yarn",
            "type": "yarn",
            "factor": 64,
            "beta_fast": 32,
            "beta_slow": 1,
            "original_max_position_embeddings": 4096,
        },
    },
    "speculators_dspark_redhat_kimi-k3": {
        "kind": "DSpark",
        "num_slots": 8,
        "sample_from_anchor": True,
        "markov_rank": 256,
        "target_layer_ids": (23, 47, 71, 87, 91),
        "sliding_layers": ALL_FIVE,
        "sliding_window": 2048,
        "is_causal": None,
        "head_dim": 64,
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_right_settings(name, real_configs):
    config = parse_config(json.loads((real_configs / f"{name}.json").read_text()))
    assert {key: getattr(config, key) for key in SETTINGS[name]} == SETTINGS[name]
    assert parse_config(public_config(config)) == config


def test_domino(real_configs):
    config = parse_config(json.loads((real_configs / "domino_qwen3-8b.json").read_text()))
    assert (config.kind, config.gru_hidden_dim, config.emb_dim) == ("Domino", 1024, 256)
    assert (config.num_slots, config.sample_from_anchor) == (16, True)
