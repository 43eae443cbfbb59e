"""Drafters as they are published: padded vocabularies, and DSpark without its head."""

from dataclasses import replace

import gguf
import pytest
import torch
import transformers
from sglang.srt.configs.inkling import InklingModelConfig

from harness.models import layouts, tiny
from sglang_lilicorr.checkpoint.fit import check_fit, count_tokens, without_padding
from sglang_lilicorr.checkpoint.gguf_write import export_gguf
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.errors import LiLiCorrError


@pytest.mark.parametrize("reader", [InklingModelConfig, transformers.InklingTextConfig])
def test_a_drafter_may_count_the_padding_or_not(reader):
    target = reader(vocab_size=16, unpadded_vocab_size=12, hidden_size=64, num_hidden_layers=4)
    assert count_tokens(target) == 12
    for size in (12, 16):
        check_fit(tiny.drafter_config(vocab_size=size), target, "it")
    for size in (11, 17):
        with pytest.raises(LiLiCorrError, match=f"`vocab_size` is {size}, but it has 16"):
            check_fit(tiny.drafter_config(vocab_size=size), target, "it")


def test_a_reduced_vocabulary_loses_its_padding():
    config = tiny.KINDS["reduced DSpark"]
    ids = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:100]
    tensors = tiny.random_tensors(config) | {"d2t": ids - torch.arange(100)}
    fitted, kept = without_padding(config, tensors, 200)
    assert (kept["d2t"] + torch.arange(fitted.draftable_rows)).tolist() == ids[ids < 200].tolist()
    for name in ("lm_head.weight", "markov_head.markov_w2.weight"):
        assert torch.equal(kept[name], tensors[name][ids < 200])


@pytest.mark.parametrize("has_confidence_head", [False, True])
def test_a_dspark_of_rank_0_is_dflash_from_the_anchors_row(has_confidence_head, tmp_path):
    config = tiny.drafter_config(head=None, sample_from_anchor=True)
    raw, tensors = layouts.speculators(*layouts.read(tiny.save_drafter(tmp_path, config)), "dspark")
    raw |= {"markov_rank": 0, "sample_from_anchor": True}
    if has_confidence_head:
        tensors["confidence_head.proj.weight"] = torch.ones(1, 64)
        tensors["confidence_head.proj.bias"] = torch.ones(1)
    found, values = load_drafter(layouts.write(tmp_path / "dspark", raw, tensors))
    assert found == config and found.num_slots == config.block_size
    torch.testing.assert_close(values, tiny.random_tensors(config))


@pytest.mark.parametrize("key", ["confidence_head", "has_confidence_head"])
def test_a_gguf_dspark_that_lost_its_head(key, tmp_path):
    config = replace(tiny.KINDS["DFlash"], has_mask_embedding=False)

    def write(value):
        def mark(writer, _size):
            writer.add_key_value(f"dflash.{key}", value, gguf.GGUFValueType.BOOL)

        export_gguf(tmp_path / "d.gguf", config, tiny.random_tensors(config), "float32", mark)
        return tmp_path / "d.gguf"

    assert load_drafter(write(False))[0].kind == "DFlash"
    with pytest.raises(LiLiCorrError, match=f"`dflash.{key}`.*Markov head is missing: markov_w1"):
        load_drafter(write(True))
