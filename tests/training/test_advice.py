"""What `lilicorr train` says before a run and after it."""

import json
import re
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from sglang_lilicorr.checkpoint.config import HeadConfig
from sglang_lilicorr.cli import app
from sglang_lilicorr.hf_target.geometry import TargetSummary, choose_config
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.training.answers import stage_cost
from sglang_lilicorr.training.batches import hold_out
from sglang_lilicorr.training.comparison import Comparison
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.initialise_head import start_as_marginals
from sglang_lilicorr.training.run import train
from sglang_lilicorr.training.shards import Entry
from sglang_lilicorr.training.state import History
from sglang_lilicorr.training.verdict import why_too_weak, why_worse
from tests.training.tiny import quick_settings, tiny_target


def lilicorr_train(tiny_path, output, options):
    line = f"train --model-path {tiny_path} --output {output} --max-new-tokens 16 {options}"
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_a_dry_run_gives_the_budget_and_leaves_nothing(tiny_path, tmp_path):
    result = lilicorr_train(tiny_path, tmp_path / "a" / "b", "--tokens 51200 --epochs 2 --dry-run")
    assert result.exit_code == 0 and not any(tmp_path.iterdir())
    assert re.search(r"about 51,000 answer tokens and 20\d training steps", result.output)
    assert re.search(r"needs about [\d.]+ MB of disk", result.output)
    assert "For scale" in result.output


def test_a_useless_drafter_is_not_recommended_and_its_run_goes_on(tiny_path, tmp_path):
    options = "--batch-size 8 --epochs 1 --learning-rate 1e-9"
    result = lilicorr_train(tiny_path, tmp_path, f"{options} --tokens 400")
    assert result.exit_code == 3, result.output
    assert "not worth serving" in result.output and "Serve it with" not in result.output
    assert all(row in result.output for row in ("marginals", "The head", "A perfect head"))
    assert "Resuming" in lilicorr_train(tiny_path, tmp_path, f"{options} --tokens 1200").output
    assert stage_cost(tmp_path / "run").tokens >= 1200


def test_the_verdict_weighs_the_cost_of_drafting_and_the_starting_point():
    good = Comparison(1.6, 2.0, 1.7, 2.1, 2.5)
    rose, fell = (History(acceptance=[(0, start), (9, 1.7)]) for start in (1.6, 1.8))
    assert not why_too_weak(good, 900) and not why_worse(rose, good, is_head_only=True)
    assert "1.40 tokens per verify" in why_too_weak(good._replace(head_tree=1.4), 900)
    assert "too few" in why_too_weak(good, 90)
    assert "1.700 against 1.800" in why_worse(fell, good, is_head_only=False)
    assert "its tree" in why_worse(rose, good._replace(head_tree=1.9), is_head_only=True)


def test_more_answers_never_move_a_trained_prompt_into_the_held_out_ones(tmp_path):
    keys = torch.randint(1 << 32, (600,), generator=torch.Generator().manual_seed(0)).tolist()
    entries = [Entry(tmp_path, 0, 9, 3, key) for key in keys]
    trained = set()
    for count in (2, 10, 40, 200, 600):
        training, held_out = hold_out(entries[:count])
        assert held_out and trained.isdisjoint(held_out)
        trained.update(training)
    assert len(held_out) == 32


def test_a_run_of_format_1_resumes(tiny_path, tmp_path):
    settings = quick_settings(tiny_path, tmp_path)
    steps = train(settings).history.steps
    marker = json.loads((tmp_path / "lilicorr-run.json").read_text()) | {"format": 1}
    del marker["settings"]["head_only"], marker["settings"]["given_answers"]
    (tmp_path / "lilicorr-run.json").write_text(json.dumps(marker))
    for path in (RunFolder(tmp_path).work / "pools").iterdir():
        pool = json.loads(path.read_text())
        del pool["given"]
        path.write_text(json.dumps(pool))
    assert train(replace(settings, epochs=3.0, tokens=800)).history.steps > steps


@pytest.mark.parametrize(("width", "layers"), [(128, 1), (256, 2)])
def test_a_new_head_gives_the_marginals_probabilities(width, layers):
    torch.manual_seed(0)
    config = choose_config(TargetSummary.of(tiny_target()), None, None, False)
    sizes = HeadConfig(**vars(config.head) | {"hidden_size": width, "num_layers": layers})
    head = LiLiCorrHead(replace(config, hidden_size=320, head=replace(sizes, factor_dim=width)))
    table = 0.1 * torch.randn(500, 320) + 0.1
    start_as_marginals(head, table)
    marginals, tokens = (3 * torch.randn(64, 7, 500)).log_softmax(-1).topk(8)
    scores = head(table[tokens], marginals, torch.randn(64, 7, 320), torch.randn(64, 320))
    error = scores.softmax(-1) - marginals.softmax(-1).unsqueeze(2)
    assert error.abs().sum(-1).mean() < 0.1
    assert (scores.argmax(-1) == 0).float().mean() > 0.97
