"""Tokens per verify at temperature 1 on a made-up target, from a weak drafter to a perfect one."""

import torch
import torch.nn.functional as F

from harness.models.synthetic import Markov

REQUESTS, STEPS, WIDTH = 64, 96, 8


def tokens_a_verify(
    model: Markov, width: int, fanout: int, sees_noise: bool
) -> tuple[float, float]:
    """Ours over the second half of the steps, and a sampled chain's from the same places."""
    calibration, seeds = model.calibration(), torch.randint(2**62, (REQUESTS,))
    last, starts, both = torch.zeros_like(seeds), seeds % 256, []
    for _ in range(STEPS):
        edges, path = model.step(calibration, last, starts, seeds, width, fanout, sees_noise)
        both.append((path.lengths.float().mean(), model.by_rejection(last, starts, WIDTH)))
        calibration.learn(edges, F.pad(path.tokens, (0, model.slots - width)), path.lengths)
        last, starts = path.bonus_tokens, path.ends
    ours, theirs = torch.tensor(both[STEPS // 2 :]).mean(0).tolist()
    return ours, theirs


def main() -> None:
    print("| Spread, error | Sampled chain | Tree | With the noise: chain | Tree | Tree of 16 |")
    for spread, error in ((3, 3), (3, 1.5), (8, 3), (8, 1.5), (3, 0.75), (3, 0.3), (3, 0)):
        torch.manual_seed(0)
        model = Markov.make(error, spread)
        ways = (WIDTH, 8, False), (WIDTH, 1, True), (WIDTH, 8, True), (2 * WIDTH, 8, True)
        ours, sampled = zip(*(tokens_a_verify(model, *way) for way in ways), strict=True)
        print(
            f"| {spread}, {error} | " + " | ".join(f"{x:.2f}" for x in (sampled[2], *ours)) + " |"
        )


if __name__ == "__main__":
    main()
