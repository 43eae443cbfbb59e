"""The loss against NVIDIA's Model-Optimizer, and the sampled softmax against the full one."""

from types import SimpleNamespace

import pytest
import torch

from sglang_lilicorr.training.drafter import Draft
from sglang_lilicorr.training.objective import Labels, drafter_loss, slot_decay
from sglang_lilicorr.training.shortlist import ShortlistSampler

VOCAB, LENGTH, TOPK = 24, 40, 8
ANCHORS = torch.tensor([3, 4, 9, 15, 20, 22, 35, 38])  # The last two blocks run past the end.


def modelopt_loss(tokens, logits, teacher, score, block, distill):
    """Its real loss methods, on an object that has our tensors in place of a model."""
    plugin = pytest.importorskip("modelopt.torch.speculative.plugins.hf_lilicorr")

    def score_lattice(*, candidate_log_probs, **_):
        scores = score(candidate_log_probs[0])[None]
        return scores[:, :, 0, 0], scores[:, :, 1:]

    head = SimpleNamespace(
        candidate_topk=TOPK,
        compose_log_factors=lambda start_scores, pair_scores: (start_scores, pair_scores),
    )

    class Model(plugin.HFLiLiCorrModel):
        _base_model_embeddings = None
        _label_shift = 0

    model = object.__new__(Model)
    model.__dict__.update(
        dflash_module=SimpleNamespace(lilicorr=head, score_lattice=score_lattice),
        dflash_block_size=block,
        dflash_loss_objective="decay",
        dflash_loss_decay_factor={8: 4.0, 16: 7.0}[block],
        dflash_dpace_alpha=0.5,
        dflash_self_logit_distillation=distill,
        dflash_lilicorr_w_ce=0.0 if distill else 0.25,
        dflash_lilicorr_w_cal=0.25 if distill else 0.0,
        dflash_lilicorr_w_pen=0.0,
        dflash_lilicorr_w_margin=0.0,
    )
    loss, _ = model._compute_loss(
        logits.view(1, -1, VOCAB),
        tokens[None],
        ANCHORS[None],
        torch.ones(1, len(ANCHORS), dtype=torch.bool),
        torch.ones(1, LENGTH),
        draft_hidden=torch.zeros(1, len(ANCHORS) * block, 1),
        base_outputs=SimpleNamespace(
            logits=teacher[None], base_hidden=None, target_hidden=torch.zeros(1, LENGTH, 1)
        ),
    )
    return loss


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("distill", [0.0, 0.5, 1.0])
def test_loss_and_gradients_match_modelopt(block, distill):
    torch.manual_seed(block)
    tokens, teacher = torch.randint(VOCAB, (LENGTH,)), 2 * torch.randn(LENGTH, VOCAB)
    wanted = ANCHORS[:, None] + torch.arange(block)
    at = wanted.clamp(max=LENGTH - 1)
    lift = 1.6 * torch.nn.functional.one_hot(tokens[at], VOCAB)  # Most labels are candidates.
    logits = (torch.randn(len(ANCHORS), block, VOCAB) + lift).requires_grad_()
    edges = torch.randn(len(ANCHORS), block - 1, TOPK, TOPK, requires_grad=True)

    def score(marginals):
        first = edges[:, :1, :1].expand(-1, -1, TOPK, -1)
        return torch.cat([first, edges[:, 1:]], dim=1) + 0.5 * marginals[:, :, None]

    log_probs = logits[:, 1:].log_softmax(-1)
    marginals, candidates = log_probs.topk(TOPK)
    top_log_probs, top_ids = teacher[at[:, 1:] - 1].log_softmax(-1).topk(VOCAB)
    labels = Labels(
        tokens[at[:, 1:]], (at == wanted)[:, 1:], top_ids, top_log_probs, at[:, 1:] >= 0
    )
    hits = (candidates == labels.tokens[..., None]).any(-1)
    assert 0.6 < hits.float().mean() < 0.95
    draft = Draft(log_probs, candidates, marginals, score(marginals))

    ours = drafter_loss(draft, labels, slot_decay(block), distill)
    hard, soft = (modelopt_loss(tokens, logits, teacher, score, block, kd) for kd in (False, True))
    theirs = (1 - distill) * hard + distill * soft
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, (logits, edges)) for x in (ours, theirs)))


def test_the_shortlist_estimates_the_partition_without_bias():
    generator = torch.Generator().manual_seed(0)
    fields = {
        "top_ids": torch.randint(50, (400, 4), generator=generator),
        "top_log_probs": torch.full((400, 4), -1.4),
    }
    sampler = ShortlistSampler([SimpleNamespace(teacher=fields.values)], 1000, 200)
    odds, needed = torch.rand(1000, generator=generator), torch.tensor([999, 500])
    lists = [sampler.draw(needed, generator) for _ in range(300)]
    estimates = torch.stack([(odds[s.tokens] * s.log_weights.exp()).sum() for s in lists])
    assert float(estimates.mean()) == pytest.approx(float(odds.sum()), rel=0.02)
    assert all(len(s.tokens) == 200 for s in lists)
    assert all(s.tokens[s.columns[needed]].equal(needed) for s in lists)
