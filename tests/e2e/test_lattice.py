"""What training sees is what the server computes."""

import pytest
import torch

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.drafting.lattice import from_marginals
from sglang_lilicorr.training import drafter as training
from sglang_lilicorr.training.drafter import Drafter, training_lattice
from sglang_lilicorr.training.target import Target
from tests.support import reference, tiny


def check_lattices(server, folder, target, case):
    with server.recording("steps") as steps, server.recording("lattices") as lattices:
        assert server.generate(case.prompt, 16)["output_ids"] == case.answer[:16]
    config, tensors = load_drafter(folder)
    drafter = Drafter(config, target, tensors)
    anchor = len(case.prompt)
    assert len(steps) > 2
    for step, (candidates, log_probs) in zip(steps, lattices, strict=True):
        expected = training_lattice(drafter, target, case.prompt + case.answer, anchor)
        assert candidates == expected.tokens[0].tolist()
        torch.testing.assert_close(
            torch.tensor(log_probs), expected.log_probs[0], atol=2e-3, rtol=0
        )
        anchor += len(step["path"])


def test_the_training_forward_gives_the_served_lattice(
    server, trained_drafter, model, tokenizer, cases
):
    check_lattices(server("tree eager"), trained_drafter, Target(model, tokenizer), cases[0])


@pytest.mark.parametrize("has_head", [True, False])
def test_so_it_does_for_qwen2_which_stock_cannot_tap(
    has_head, zygote, tokenizer, tmp_path, monkeypatch
):
    model = tiny.save_target("qwen2", tmp_path / "target")
    drafter = tiny.save_drafter(tmp_path / "drafter", tiny.drafter_config())
    with zygote.serve(
        "--model-path",
        tmp_path / "target",
        "--speculative-algorithm LILICORR --speculative-draft-model-path",
        drafter,
        "--dtype float32 --skip-tokenizer-init --skip-server-warmup --max-total-tokens 512",
        "--disable-cuda-graph --disable-overlap-schedule --speculative-num-draft-tokens 12",
        probes=["steps", "lattices", *["without_head"] * (not has_head)],
    ) as server:
        case = reference.greedy(model, list(range(10, 22)), 20)
        if not has_head:
            monkeypatch.setattr(training, "from_scores", lambda *draft: from_marginals(*draft[:2]))
        check_lattices(server, drafter, Target(model, tokenizer), case)
