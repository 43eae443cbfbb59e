"""Awkward logits, and what `logit_stats` must say of them. Needs torch alone."""

import torch


def awkward_logits(vocab, excluded):
    logits = torch.randn(7, vocab, generator=torch.Generator().manual_seed(vocab)) * 4
    logits[1, excluded] = 25  # The excluded token leads.
    logits[2, excluded] = 500  # So far that all other probabilities are zero.
    logits[3, [2, vocab - 2]] = 30  # A tie.
    logits[4, : vocab - 3] = -torch.inf  # Whole tiles are banned.
    logits[5] += 1000
    logits[6] = 0
    return logits


def assert_right(stats, logits, excluded):
    logits = logits.cpu().double()
    p = logits.softmax(1)
    allowed = logits.index_fill(1, torch.tensor(excluded), -torch.inf)
    best = p.gather(1, allowed.topk(2).indices)
    top, *floats = (stat.cpu() for stat in stats)
    peak = logits.amax(1)
    total = (logits - peak[:, None]).exp().sum(1)
    right = best[:, 0], best[:, 0] - best[:, 1], torch.special.entr(p).sum(1), peak, total
    assert top.tolist() == allowed.argmax(1).tolist()
    torch.testing.assert_close(
        torch.stack(floats).double(), torch.stack(right), atol=2e-5, rtol=2e-5
    )
