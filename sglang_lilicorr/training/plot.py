"""Draws a run's loss and acceptance."""

from pathlib import Path

from matplotlib.figure import Figure

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.training.state import History


def plot(history: History, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss = figure.add_subplot(1, 2, 1)
    acceptance = figure.add_subplot(1, 2, 2)
    # On a CPU every eighth step trains whole blocks and has a higher loss, so average over eights.
    span = 8 * (history.steps // 800 + 1)
    ends = range(min(span, history.steps), history.steps + 1, span)
    chunks = [history.losses[max(0, end - span) : end] for end in ends]
    loss.plot(ends, [sum(chunk) / len(chunk) for chunk in chunks])
    loss.set(title="Training loss", xlabel="step", yscale="log")
    acceptance.plot(*zip(*history.acceptance, strict=True), marker="o")
    acceptance.set(title="Held-out tokens per verify (greedy chain)", xlabel="step")
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
