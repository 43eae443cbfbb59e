"""Exact-match accuracy against tokens a forward, for every rule, on the small model."""

import random
from pathlib import Path

import typer
from matplotlib.figure import Figure

from sglang_lilicorr.http_client import local_session
from sglang_lilicorr.local_server import running_server
from sglang_lilicorr.training.small_diffusion.export import BLOCK
from sglang_lilicorr.training.small_diffusion.tasks import Problem, problems

SWEEPS = {  # The first setting of each is its default.
    "low_confidence": [{}, {"threshold": 0.8}, {"threshold": 0.5}],
    "top_k": [{}, {"count": 2}, {"count": 4}],
    "factor": [{}, {"factor": 0.2}, {"factor": 2}],
    "frechet": [{}, {"delta": 0.9}, {"delta": 0}],
    "entropy_bounded": [{}, {"gamma": 0.5}, {"gamma": 1.5}],
    "hierarchical": [{}, {"high": 0.75}, {"high": 0.5, "low": 0.3}],
    "credit": [{}, {"threshold": 0.98}, {"threshold": 0.65}],
    "joint_threshold": [{}, {"edit_threshold": 0.9, "threshold": 0.9}, {"max_post_edit_steps": 0}],
}
NEW_TOKENS = 16


def measure(url: str, questions: list[Problem], params: dict) -> tuple[float, float]:
    """Tokens for each forward that a request takes part in, and the percentage of right answers."""
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    sampling["custom_params"] = params
    body = {"input_ids": [one.prompt_ids for one in questions], "sampling_params": sampling}
    before = steps_taken(url)
    answers = local_session().post(f"{url}/generate", json=body).json()
    right = sum(
        answer["output_ids"][: len(one.answer_ids)] == one.answer_ids
        for answer, one in zip(answers, questions, strict=True)
    )
    return NEW_TOKENS * len(questions) / (steps_taken(url) - before), 100 * right / len(questions)


def steps_taken(url: str) -> int:
    info = local_session().get(f"{url}/server_info").json()
    return info["internal_states"][0]["lilicorr"]["steps"]


def main(model_path: str, plot: Path = Path("docs/dllm-rules.png"), count: int = 200) -> None:
    questions, figure = problems(count, random.Random(1)), Figure((10, 4.5), layout="constrained")
    whole, close = figure.subplots(1, 2)
    args = ["--model-path", model_path, "--dtype", "float32", "--dllm-algorithm", "low_confidence"]
    with running_server(args) as url:
        for rule, sweep in SWEEPS.items():
            points = [measure(url, questions, {"dllm_algorithm": rule} | one) for one in sweep]
            for options, (speed, accuracy) in zip(sweep, points, strict=True):
                print(
                    f"{rule:16} {speed:.2f} tokens a forward {accuracy:5.1f}% {options}", flush=True
                )
            for axes in (whole, close):
                (line,) = axes.plot(*zip(*sorted(points), strict=True), ".-", label=rule, alpha=0.8)
                axes.plot(*points[0], "o", color=line.get_color(), markersize=9, fillstyle="none")
                axes.grid(alpha=0.3)
    figure.suptitle(f"The small model: sorting and running sums, block {BLOCK}, {count} prompts")
    figure.supxlabel("Tokens a forward (rings mark the defaults)")
    whole.set(ylabel="Exact match, %")
    whole.legend()
    close.set(xlim=(2.5, 4.1), ylim=(85, 100), title="The upper right corner")
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    typer.run(main)
