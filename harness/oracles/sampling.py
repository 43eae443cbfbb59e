"""Whether sampled answers follow the target's distribution."""

import torch
from scipy.stats import kstest, norm

from harness.oracles.reference import answer_logits

SIGNIFICANCE = 1e-3


def fit(draws, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """The p-value that each (logits, token) is a draw from these settings.

    Favouring or avoiding drafted tokens, which are the likely ones, fails two tests. With tokens
    ranked by probability, the mass above a fair draw plus a uniform share of its own is uniform.
    And the draws' total surprise is normal about their total entropy.
    """
    logits, drawn = (torch.cat(part) for part in zip(*draws, strict=True))
    probs, order = (logits / temperature).softmax(-1).sort(descending=True)
    kept = (probs.cumsum(-1) - probs <= top_p) & (probs >= min_p * probs[:, :1])
    probs = (probs * kept)[:, :top_k]
    probs /= probs.sum(-1, keepdim=True)
    is_drawn = order[:, :top_k] == drawn[:, None]
    own, through = ((x * is_drawn).sum(-1) for x in (probs, probs.cumsum(-1)))
    if not own.all():
        return 0.0
    share = torch.rand(len(own), generator=torch.Generator().manual_seed(0))
    entropy = -probs.xlogy(probs).sum(-1)
    variance = probs.sqrt().xlogy(probs).square().sum(-1) - entropy**2
    deviations = (own.log() + entropy).sum() / variance.sum().sqrt()
    return 2 * min(kstest(through - share * own, "uniform").pvalue, 2 * norm.sf(deviations.abs()))


def draw_answers(server, model, cases, settings):
    """Each answer's logits and tokens from the second on, and the answers."""
    draws, answers = [], []
    for index in range(16):
        prompt = cases[index % 4].prompt
        answer = server.generate(
            prompt, 25, extra={"rid": f"{settings} {index}"}, ignore_eos=True, **settings
        )
        ids = answer["output_ids"]
        draws.append((answer_logits(model, prompt, ids)[1:], torch.tensor(ids[1:])))
        answers.append(answer)
    return draws, answers
