"""Our DFlash and DFlash2 against their authors' package, on the same files."""

from dataclasses import replace

import pytest
import torch
from transformers import Qwen3Config

from harness.models import tiny
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.tree.growth import grow_torch
from tests.training.tiny import tiny_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PLAIN = tiny.drafter_config(head=None, num_target_layers=4)
ANCHOR = 20


@pytest.mark.parametrize(
    "config",
    [
        PLAIN,
        replace(PLAIN, rope_scaling=YARN, attention_bias=True, is_causal=True),
        replace(PLAIN, sliding_layers=(1,), sliding_window=8),
        replace(tiny.KINDS["DFlash2"], num_target_layers=4),
    ],
    ids=["DFlash", "causal with YaRN", "sliding", "DFlash2"],
)
@torch.no_grad()
def test_the_same_candidates_probabilities_and_path(config, tmp_path):
    package = pytest.importorskip("dflash.model")
    model = tiny.save_target("qwen3", tmp_path / "target")
    folder = tiny.save_drafter(tmp_path / "drafter", config)
    kind = package.DFlash2DraftModel if config.selector_rank else package.DFlashDraftModel
    theirs = kind.from_pretrained(folder, config=Qwen3Config.from_pretrained(folder)).eval()

    tokens, aux_layers = torch.arange(10, 12 + ANCHOR), config.target_layer_ids
    states = model(tokens[None], output_hidden_states=True).hidden_states
    block = torch.tensor([[tokens[ANCHOR]] + [config.mask_token_id] * config.num_slots])
    hidden = theirs(
        position_ids=torch.arange(ANCHOR + config.block_size)[None],
        noise_embedding=model.get_input_embeddings()(block),
        target_hidden=package.extract_context_feature(states, list(aux_layers))[:, :ANCHOR],
        is_causal=False,
    )[:, 1:]
    best = theirs.compute_logits(hidden, model.lm_head).log_softmax(-1).topk(config.topk)

    target = Target(model, tiny_target().tokenizer)
    text = Text(tokens, ANCHOR, {layer: states[layer + 1][0] for layer in aux_layers})
    lattice = OfflineDrafter(Fitted(*load_drafter(folder), None), target).draft(text).lattice
    assert torch.equal(lattice.tokens, best.indices)
    if not config.selector_rank:
        torch.testing.assert_close(lattice.log_probs[:, :, 0], best.values, atol=1e-4, rtol=0)
        return
    path, _, _ = theirs.propose(hidden, block[:, 0], model.lm_head, 0.0)
    assert torch.equal(grow_torch(block[:, 0], lattice, config.block_size, 1).tokens[:, 1:], path)
    assert not torch.equal(path, best.indices[..., 0])
    _, candidates, shares = theirs.propose(hidden, block[:, 0], model.lm_head, 1.0)
    ours = lattice.log_probs[0, 0, 0].softmax(-1)[lattice.tokens[0, 0].argsort()]
    torch.testing.assert_close(ours, shares[0, 0, candidates[0, 0].argsort()], atol=1e-4, rtol=0)
