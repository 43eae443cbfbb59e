"""Fits `tree.lookup.TRUST` by logistic regression, and shows how well the current one fits.

A sample is a found token whose predecessors were right, in the target's greedy answers. Answers
end where they begin to loop. Never calibrate on prompts that a benchmark measures.
"""

from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
import typer

from sglang_lilicorr.bench.prompts import sample
from sglang_lilicorr.bundled import DEMO_TARGET, bundled_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.data import read_prompts
from sglang_lilicorr.hf_target.generate import Answer, generate
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.tree import lookup
from sglang_lilicorr.tree.lattice import Proposal, from_scores, lattice_for


def samples_of(drafter: Drafter, answer: Answer) -> tuple[torch.Tensor, torch.Tensor]:
    text, slots = answer.tokens, drafter.config.num_slots
    anchors, reach = torch.arange(answer.start, len(text) - 1), 2 * slots + 1
    draft = drafter([drafter.context(answer.aux_hidden)], [anchors], text[anchors], slots)
    lattice = from_scores(draft.tokens, draft.marginals, draft.scores)
    lattice = lattice_for(Proposal(lattice, draft.marginals), drafter.config.topk)
    match = lookup.find(
        text, torch.arange(len(text))[None], torch.zeros_like(anchors), anchors, reach
    )
    probs, same = lookup.probs_along_match(lattice, match)
    features = lookup.features((probs * same).sum(-1, keepdim=True).clamp(max=1), match, slots)

    truth = F.pad(text, (0, reach), value=-1)[anchors[:, None] + 1 + torch.arange(reach)]
    right = match.tokens == truth
    reached = F.pad(right[:, :-1], (1, 0), value=True).cummin(1).values
    counts = reached & (truth >= 0) & (match.lengths > 0)[:, None]
    return torch.cat(features, dim=-1)[counts].double(), right[counts].double()


@torch.no_grad()
def main(
    prompts: list[str],
    draft_model_path: Annotated[Path | None, typer.Option(help="Default: the bundled one.")] = None,
    model_path: str = DEMO_TARGET,
    samples: Annotated[int, typer.Option(help="Prompts from each source.")] = 24,
) -> None:
    target = Target.load(model_path, torch.device("cpu"))
    config, tensors = load_drafter(draft_model_path or bundled_drafter(model_path))
    drafter, parts = Drafter(config, target, tensors), []
    for source in prompts:
        ids = sample(target.tokenizer, list(read_prompts(source)), samples)
        answers = generate(target, ids, config.target_layer_ids, 160)
        parts += [samples_of(drafter, one) for one in answers if len(one.tokens) > one.start + 1]
    x, y = map(torch.cat, zip(*parts, strict=True))

    fitted = x.new_zeros(x.shape[1])
    for _ in range(12):  # Newton's method.
        p = (x @ fitted).sigmoid()
        fitted += torch.linalg.solve(x.T * (p * (1 - p)) @ x, x.T @ (y - p))
    for name, weights in (("fitted", fitted), ("current", x.new_tensor(lookup.TRUST))):
        loss = F.binary_cross_entropy_with_logits(x @ weights, y)
        print(name, lookup.Trust(*weights.round(decimals=2).tolist()), f"log loss {loss:.3f}")
    p = (x @ x.new_tensor(lookup.TRUST)).sigmoid()
    for fifth in range(5):
        some = (5 * p).long() == fifth
        print(f"{int(some.sum()):6} trusted {p[some].mean():.2f}, right {y[some].mean():.2f}")


if __name__ == "__main__":
    typer.run(main)
